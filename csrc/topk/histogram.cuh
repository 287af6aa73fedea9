// Counts scores in bins, the best first, and finds the bin in which a wanted number is reached.
#pragma once

#include "topk/bins.cuh"
#include "topk/row_cluster.cuh"

namespace mtp::topk {

static_assert(kBins == kWarpSize * kWarpSize, "a lane for each group, then for each bin in one");

// Counts over a cluster, and over its blocks before this one, which say where this one writes.
struct Share {
  int all;
  int earlier;
};

struct Cut {
  int bin;  // -1 if there are too few scores
  Share above;
  Share members;
};

__device__ inline int sum_through_lane(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int other = __shfl_up_sync(kFullWarp, value, step);
    if (lane() >= step) value += other;
  }
  return value;
}

// This lies in shared memory. Its methods are for the whole block, except `add`.
class alignas(kVectorBytes) Histogram {
 public:
  __device__ void clear() {
#pragma unroll 1
    for (int quad = threadIdx.x; quad < kBins / kQuad; quad += blockDim.x) {
      reinterpret_cast<int4*>(bins_)[quad] = {};
    }
  }

  // Bin kBins takes what does not count, which is quicker than a branch.
  __device__ void add(int bin, int count = 1) { atomicAdd(&bins_[bin], count); }

  // Other blocks may read this one's counts until the cluster's next barrier.
  __device__ Cut find(const Cluster& cluster, int wanted) {
    const bool searches = threadIdx.x < kWarpSize;
    __syncthreads();
    if (searches) groups_[lane()] = group_sum();
    if (cluster.size > 1) publish_to_cluster();
    if (searches) {
      Cut cut{};
      narrow(cut, gather(cluster, &groups_[lane()]), wanted);
      if (cut.bin >= 0) narrow(cut, gather(cluster, &bins_[cut.bin * kWarpSize + lane()]), wanted);
      if (lane() == 0) cut_ = cut;
    }
    __syncthreads();
    return cut_;
  }

 private:
  // Each lane starts at another quad, and so in other banks.
  __device__ int group_sum() const {
    constexpr int kQuads = kWarpSize / kQuad;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int4 quad =
          reinterpret_cast<const int4*>(bins_)[lane() * kQuads + (lane() + i) % kQuads];
      sum += quad.x + quad.y + quad.z + quad.w;
    }
    return sum;
  }

  // The size is a constant, so that all loads are in flight at once.
  template <int kBlocks = 1>
  __device__ static Share gather(const Cluster& cluster, const int* own) {
    if constexpr (kBlocks < kMaxBlocks) {
      if (cluster.size > kBlocks) return gather<2 * kBlocks>(cluster, own);
    }
    int counts[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      counts[block] = kBlocks == 1 ? *own : Cluster::read_in_block(block, own);
    Share share{};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      share.all += counts[block];
      if (block + 1 < kBlocks && block < cluster.rank) share.earlier += counts[block];
    }
    return share;
  }

  // Each lane has one part of the cut's bin. Moves the cut to the part that reaches `wanted`.
  __device__ static void narrow(Cut& cut, Share part, int wanted) {
    const int through = cut.above.all + sum_through_lane(part.all);
    const int found = __ffs(__ballot_sync(kFullWarp, through >= wanted)) - 1;
    cut.bin = cut.bin * kWarpSize + found;
    cut.above = {
        __shfl_sync(kFullWarp, through - part.all, found),
        cut.above.earlier + __reduce_add_sync(kFullWarp, lane() < found ? part.earlier : 0)};
    cut.members = {__shfl_sync(kFullWarp, part.all, found),
                   __shfl_sync(kFullWarp, part.earlier, found)};
  }

  int bins_[kBins + 1];
  int groups_[kWarpSize];
  Cut cut_;
};

}  // namespace mtp::topk
