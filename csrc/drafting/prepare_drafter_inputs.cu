// Pairs each hidden state with the token that follows it, for the drafter's first pass.
#include "drafting/rows.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int64_t kMasked = -1;

struct PrepareParams {
  PackedStep step;
  DrafterInputs drafter;
  int64_t context_rows;

  __device__ int64_t offset(int64_t request) const {
    return pointer<int64_t>(step.offsets)[request];
  }
  __device__ int64_t window() const { return step.past_tokens.columns; }

  __device__ bool is_live(int64_t request) const {
    const bool has_rows = request < step.contexts
                              ? offset(request + 1) <= context_rows
                              : within(read(step.counts, request) - 1, drafter.accepted.columns);
    return has_rows && within(read(step.slots, request), step.past_tokens.rows);
  }

  // Returns the context request that owns a row, or the number of contexts if none does.
  __device__ int64_t owner(int64_t row) const {
    int64_t low = 0, high = step.contexts;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (offset(middle + 1) <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

struct DrafterRow {
  int64_t token = 0;
  int64_t position = kMasked;
  Address hidden = 0;  // zeros if absent
  int64_t step_bytes = 0;
};

template <typename Unit>
__device__ DrafterRow context_row(const PrepareParams& p, int64_t row) {
  const int64_t request = p.owner(row);
  if (request == p.step.contexts || !p.is_live(request)) return {};
  int64_t token;
  if (row + 1 < p.offset(request + 1)) {
    token = read(p.step.input_ids, row + 1);
  } else {
    token = p.drafter.next_chunk_tokens.data ? read(p.drafter.next_chunk_tokens, request) : -1;
    if (token < 0) token = read(p.drafter.accepted, request);
  }
  const auto source = RawRow<Unit>::input(p.step, row);
  return {token, read(p.drafter.past_lens, request) + row - p.offset(request), source.start,
          source.step_bytes};
}

template <typename Unit>
__device__ DrafterRow generation_row(const PrepareParams& p, int64_t row) {
  const int64_t request = p.step.contexts + row / p.window();
  const int64_t entry = row % p.window();
  if (!p.is_live(request)) return {};
  const int64_t slot = read(p.step.slots, request);
  const int64_t count = read(p.step.counts, request);
  const int64_t token = entry + 1 < p.window() ? read(p.step.past_tokens, slot, entry + 1)
                                               : read(p.drafter.accepted, request, count - 1);
  const auto source = RawRow<Unit>::window(p.step, slot, entry);
  return {token, read(p.drafter.past_lens, request) + count - p.window() + entry, source.start,
          source.step_bytes};
}

__device__ int64_t last_row(const PrepareParams& p, int64_t request) {
  if (!p.is_live(request)) return kMasked;
  if (request < p.step.contexts) {
    return p.offset(request + 1) > p.offset(request) ? p.offset(request + 1) - 1 : kMasked;
  }
  return p.window() ? p.context_rows + (request - p.step.contexts + 1) * p.window() - 1 : kMasked;
}

// There is a block for each output row, then blocks with a thread for each request's last row.
template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    prepare_drafter_inputs_kernel(const __grid_constant__ PrepareParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const int64_t row = blockIdx.x;
  if (row >= p.drafter.ids.rows) {
    const int64_t request = (row - p.drafter.ids.rows) * kThreads + threadIdx.x;
    if (request < p.step.slots.rows) write(p.drafter.last_rows, request, 0, last_row(p, request));
    return;
  }

  const DrafterRow found = row < p.context_rows ? context_row<Unit>(p, row)
                                                : generation_row<Unit>(p, row - p.context_rows);
  if (threadIdx.x == 0) {
    write(p.drafter.ids, row, 0, max(found.token, int64_t{0}));
    write(p.drafter.positions, row, 0, max(found.position, kMasked));
  }
  const int64_t units = units_in_row<Unit>(p.step);
  Unit* output = pointer<Unit>(p.drafter.hidden) + row * units;
  for (int64_t first = threadIdx.x; first < units; first += kThreads * kLoadsInFlight) {
    Unit held[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t unit = first + i * kThreads;
      if (found.hidden && unit < units)
        held[i] = *pointer<Unit>(found.hidden + unit * found.step_bytes);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < units) output[first + i * kThreads] = held[i];
    }
  }
}

}  // namespace

void prepare_drafter_inputs(const CudaStream& stream, const PackedStep& step,
                            const DrafterInputs& drafter) {
  const int64_t window_rows = (step.slots.rows - step.contexts) * step.past_tokens.columns;
  const PrepareParams params{step, drafter, drafter.ids.rows - window_rows};
  const int64_t blocks = drafter.ids.rows + ceil_div<int64_t>(step.slots.rows, kThreads);
  dispatch_unit(step, [&](auto unit) {
    launch(stream, {dim3(blocks), kThreads}, prepare_drafter_inputs_kernel<decltype(unit)>, params);
  });
}

}  // namespace mtp
