// Packs the drafter's first pass: a context's rows, and each generation request's accepted path.
#include "drafting/row_offsets.cuh"
#include "tree/links.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 128;
constexpr int kPaddingRows = 16 * kThreads;  // for one block

// A request's rows in the step's input and in the output.
struct Extent {
  int64_t source;
  int64_t length;
  int64_t first;
  int64_t count;
};

// Every block sums the lengths for itself, so that one launch is enough. Past the last request come
// the unused rows.
__device__ Extent find_extent(const DraftInputs& p, int64_t wanted) {
  __shared__ RowOffsets<kThreads>::Storage storage[2];
  __shared__ Extent found;
  RowOffsets<kThreads> sources(storage[0]), firsts(storage[1]);
  for (int64_t base = 0; base <= wanted; base += kThreads) {
    const int64_t request = base + threadIdx.x;
    Extent own{};
    const int64_t accepted = request < p.seq_lens.rows ? read(p.accepted.counts, request) : 0;
    own.length = packed_length(p.seq_lens, request);
    own.source = sources.next(own.length);
    if (own.source + own.length <= p.input_ids.rows) {
      const bool fits = within(accepted - 1, min(own.length, p.accepted.tokens.columns));
      own.count = request < p.contexts ? own.length : (fits ? accepted : 0);
    }
    own.first = firsts.next(own.count);
    if (request == wanted) found = own;
    __syncthreads();
  }
  return found;
}

__device__ int64_t context_token(const DraftInputs& p, int64_t request, const Extent& own,
                                 int64_t row) {
  if (row + 1 < own.count) return read(p.input_ids, own.source + row + 1);
  const int64_t next = p.next_chunk_tokens.data ? read(p.next_chunk_tokens, request) : kAbsent;
  return next >= 0 ? next : read(p.accepted.tokens, request);
}

__device__ void store_row(const DraftInputs& p, int64_t row, int64_t token, int64_t hidden_row,
                          int64_t position) {
  write(p.ids, row, 0, token);
  write(p.hidden_rows, row, 0, hidden_row);
  write(p.positions, row, 0, position);
}

// There is a block for each request, and then some that share the unused rows.
__global__ void __launch_bounds__(kThreads)
    draft_inputs_kernel(const __grid_constant__ DraftInputs p) {
  wait_for_previous_launch();
  release_next_launch();
  const int64_t request = blockIdx.x;
  const bool is_request = request < p.seq_lens.rows;
  const int64_t past = is_request ? read(p.past_lens, request) : 0;
  const Extent own = find_extent(p, min(request, p.seq_lens.rows));
  if (!is_request) {
    const int64_t first = own.first + (request - p.seq_lens.rows) * kPaddingRows;
    const int64_t end = min(first + kPaddingRows, p.ids.rows);
    for (int64_t row = first + threadIdx.x; row < end; row += kThreads) {
      store_row(p, row, kAbsent, kAbsent, kAbsent);
    }
    return;
  }

  const bool is_context = request < p.contexts;
  for (int64_t row = threadIdx.x; row < own.count; row += kThreads) {
    const int64_t node = is_context ? row : read(p.accepted.nodes, request, row);
    const int64_t token =
        is_context ? context_token(p, request, own, row) : read(p.accepted.tokens, request, row);
    store_row(p, own.first + row, token, within(node, own.length) ? own.source + node : kAbsent,
              past + row);
  }
  if (threadIdx.x == 0) {
    write(p.last_rows, request, 0, own.count ? own.first + own.count - 1 : kAbsent);
  }
}

}  // namespace

void draft_inputs(const CudaStream& stream, const DraftInputs& inputs) {
  const int64_t blocks = inputs.seq_lens.rows + inputs.ids.rows / kPaddingRows + 1;
  launch(stream, {dim3(blocks), kThreads}, draft_inputs_kernel, inputs);
}

}  // namespace mtp
