// Appends a step's rows to each slot's window, in place.
#include <algorithm>

#include "drafting/rows.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;
constexpr int64_t kMaxColumnBlocks = 64;

// Moves one column up by `count` entries and fills its end with new ones. A single thread owns the
// column, and each entry comes from a later one, so nothing is overwritten before it is read.
template <typename Old, typename New, typename Store>
__device__ void shift_column(int64_t width, int64_t count, Old old_entry, New new_entry,
                             Store store) {
  for (int64_t first = 0; first < width; first += kLoadsInFlight) {
    decltype(old_entry(0)) held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t source = first + i + count;
      if (first + i < width)
        held[i] = source < width ? old_entry(source) : new_entry(source - width);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < width) store(first + i, held[i]);
    }
  }
}

// There is a block for each request (x) and share of the columns (y). The last share is the tokens.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) update_history_kernel(const PackedStep step) {
  using Row = RawRow<Unit>;
  wait_for_previous_launch();
  release_next_launch();
  const int64_t request = blockIdx.x;
  const int64_t slot = read(step.slots, request);
  const int64_t start = pointer<int64_t>(step.offsets)[request];
  const int64_t length = pointer<int64_t>(step.offsets)[request + 1] - start;
  const int64_t count = request < step.contexts ? length : read(step.counts, request);
  const int64_t width = step.past_tokens.columns;
  if (!within(slot, step.past_tokens.rows) || count < 1 || count > length ||
      start + length > step.hidden.rows) {
    return;
  }

  const int column_blocks = gridDim.y - 1;
  if (blockIdx.y == column_blocks) {
    if (threadIdx.x > 0) return;
    return shift_column(
        width, count, [&](int64_t entry) { return read(step.past_tokens, slot, entry); },
        [&](int64_t row) { return read(step.input_ids, start + row); },
        [&](int64_t entry, int64_t token) { write(step.past_tokens, slot, entry, token); });
  }
  for (int64_t unit = blockIdx.y * kThreads + threadIdx.x; unit < units_in_row<Unit>(step);
       unit += column_blocks * kThreads) {
    shift_column(
        width, count, [&](int64_t entry) { return Row::window(step, slot, entry)[unit]; },
        [&](int64_t row) { return Row::input(step, start + row)[unit]; },
        [&](int64_t entry, Unit value) { Row::window(step, slot, entry)[unit] = value; });
  }
}

}  // namespace

void update_history(const CudaStream& stream, const PackedStep& step) {
  dispatch_unit(step, [&](auto unit) {
    using Unit = decltype(unit);
    const int64_t blocks =
        std::min(ceil_div<int64_t>(units_in_row<Unit>(step), kThreads), kMaxColumnBlocks);
    launch(stream, {dim3(step.slots.rows, blocks + 1), kThreads}, update_history_kernel<Unit>,
           step);
  });
}

}  // namespace mtp
