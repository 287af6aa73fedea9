// Where each request's rows start in a packed batch.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/ids.cuh"

namespace mtp {

// A request has no rows if its length is negative, or if it lies past the batch.
__device__ inline int64_t packed_length(const Ids& lengths, int64_t request) {
  constexpr int64_t kLongest = int64_t{1} << 31;  // past any batch, and no sum overflows
  return request < lengths.rows ? min(max(read(lengths, request), int64_t{0}), kLongest) : 0;
}

// Sums lengths in rounds, in each of which every thread of the block gives one.
template <int kThreads>
class RowOffsets {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  using Storage = typename Scan::TempStorage;

  __device__ explicit RowOffsets(Storage& storage) : storage_(storage) {}

  // Returns the sum of all earlier lengths. The block must synchronise between two rounds.
  __device__ int64_t next(int64_t length) {
    int64_t offset, total;
    Scan(storage_).ExclusiveSum(length, offset, total);
    offset += earlier_;
    earlier_ += total;
    return offset;
  }

 private:
  Storage& storage_;
  int64_t earlier_ = 0;
};

}  // namespace mtp
