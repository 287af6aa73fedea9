// The rows of a packed batch: one for each context request, then K + 1 for each generation request.
#pragma once

#include "common/ids.cuh"
#include "common/warp.cuh"

namespace mtp {

constexpr int kMaxRequestRows = 256;  // mirrored in mtp_ops/ops/sampling/packed_batch.py
constexpr int kNoToken = -1;

struct Request {
  int64_t index;
  int64_t generation;  // its row in the drafts
  int64_t first_row;
  int drafts;

  __device__ Request(const DraftBatch& batch, int64_t request)
      : index(request),
        generation(request - batch.contexts),
        first_row(generation < 0 ? request : batch.contexts + generation * batch.accepted.columns),
        drafts(generation < 0 ? 0 : batch.drafts.columns) {}

  __device__ static Request of_row(const DraftBatch& batch, uint32_t row) {
    const uint32_t width = batch.accepted.columns;
    return {batch, row < batch.contexts ? row : batch.contexts + (row - batch.contexts) / width};
  }

  // Returns the draft that row `depth` judges. The last row has none.
  __device__ int64_t draft(const DraftBatch& batch, int depth) const {
    return depth < drafts ? read(batch.drafts, generation, depth) : kNoToken;
  }
};

// One warp stores the first `count - 1` drafts, then `last`, then padding.
__device__ inline void write_accepted(const DraftBatch& batch, const Request& request, int count,
                                      int64_t last) {
  for (int depth = lane(); depth < batch.accepted.columns; depth += kWarpSize) {
    const int64_t token =
        depth < count - 1 ? request.draft(batch, depth) : (depth < count ? last : kNoToken);
    write(batch.accepted, request.index, depth, token);
  }
  if (lane() == 0) pointer<int32_t>(batch.counts)[request.index] = count;
}

}  // namespace mtp
