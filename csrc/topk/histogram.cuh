// Counts scores in bins, the best first, and finds the bin in which a wanted number is reached.
#pragma once

#include "topk/team.cuh"

namespace mtp::topk {

constexpr int kDigitBits = 10;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == kWarpSize * kWarpSize, "a lane for each group, then for each bin in one");

// Equal bins between two scores. Whatever those are, a better score never gets a later bin, so a
// bad range costs only time. NaN and all above the range go first. All below it get bin kBins,
// which is never counted.
class LinearBins {
 public:
  // Scores this large are masks or overflows, and would squeeze the others into one bin.
  static constexpr float kOrdinary = 60000.0f;

  __device__ LinearBins(float low, float high) : high_(high) {
    width_ = fmaxf(high - low, kNarrowest);
    scale_ = __fdividef(1.0f, width_);
  }

  // From 0 at the top of the range to 1 at its bottom.
  __device__ float depth(float score) const {
    return __saturatef(fmaf(score, -scale_, high_ * scale_));
  }
  __device__ static float first_depth(int bin) { return bin * (1.0f / kBins); }

  // A subnormal's bits are its multiple of 2^-149, so this rounds down without a conversion.
  __device__ int operator()(float score) const {
    return __float_as_int(__fmul_rz(depth(score), kBins * 0x1p-149f));
  }

  // A little less than the lowest score in a bin.
  __device__ float below(int bin) const { return high_ - (bin + 1.1f) * (width_ / kBins); }

 private:
  static constexpr float kNarrowest = 1e-30f;
  float high_, width_, scale_;
};

// Counts over a team, and over its blocks before this one, which say where this one writes.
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

// Lies in shared memory. Its methods are for the whole block, except `add`.
class alignas(kVectorBytes) Histogram {
 public:
  __device__ void clear() {
#pragma unroll 1
    for (int quad = threadIdx.x; quad < kBins / kQuad; quad += blockDim.x) {
      reinterpret_cast<int4*>(bins_)[quad] = {};
    }
  }

  __device__ void add(int bin, int count = 1) { atomicAdd(&bins_[bin], count); }

  // Other blocks may read this one's counts until the team's next barrier.
  __device__ Cut find(const Team& team, int wanted) {
    const bool searches = threadIdx.x < kWarpSize;
    __syncthreads();
    if (searches) groups_[lane()] = group_sum();
    if (team.size > 1) team.publish();
    if (searches) {
      Cut cut{};
      narrow(cut, gather(team, &groups_[lane()]), wanted);
      if (cut.bin >= 0) narrow(cut, gather(team, &bins_[cut.bin * kWarpSize + lane()]), wanted);
      if (lane() == 0) cut_ = cut;
    }
    __syncthreads();
    return cut_;
  }

 private:
  static constexpr int kQuad = 4;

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

  __device__ static Share gather(const Team& team, int* own) {
    if (team.size == 1) return {*own, 0};
    constexpr int kLoadsInFlight = 8;
    Share share{};
#pragma unroll 1
    for (int first = 0; first < team.size; first += kLoadsInFlight) {
      int counts[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        counts[i] = *team.in_block((first + i) & (team.size - 1), own);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i < team.size) share.all += counts[i];
        if (first + i < team.rank) share.earlier += counts[i];
      }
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
