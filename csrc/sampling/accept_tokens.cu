// Greedy acceptance, given the target's token for each row.
#include "sampling/batch.cuh"

namespace mtp {
namespace {

// There is a warp for each request, and a lane for each row.
__global__ void __launch_bounds__(kItemThreads)
    accept_tokens_kernel(const Ids targets, const DraftBatch batch) {
  wait_for_previous_launch();
  release_next_launch();
  if (warp_item() >= batch.accepted.rows) return;
  const Request request(batch, warp_item());
  for (int first = 0;; first += kWarpSize) {
    const int depth = first + lane();
    const int64_t target = depth <= request.drafts ? read(targets, request.first_row + depth) : 0;
    const bool passes = depth < request.drafts && request.draft(batch, depth) == target;
    if (const int stop = __ffs(__ballot_sync(kFullWarp, !passes))) {
      return write_accepted(batch, request, first + stop, __shfl_sync(kFullWarp, target, stop - 1));
    }
  }
}

}  // namespace

void accept_tokens(const CudaStream& stream, const Ids& targets, const DraftBatch& batch) {
  launch(stream, warp_for_each(batch.accepted.rows), accept_tokens_kernel, targets, batch);
}

}  // namespace mtp
