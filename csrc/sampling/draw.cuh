// Draws an item in proportion to its weight, without storing a cumulative sum.
#pragma once

#include "sampling/spans.cuh"

namespace mtp {

// Inverts a cumulative sum, by one warp: finds the last item with any weight that starts at or
// before the threshold. So no rounding can pick an item of weight zero.
class Draw {
 public:
  __device__ explicit Draw(float threshold) : threshold_(threshold) {}

  // Takes the next items, kCount from each lane in the order of the lanes.
  template <int kCount>
  __device__ void offer(const float* weights, int first_item) {
    float through = 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) through += weights[i];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float earlier = __shfl_up_sync(kFullWarp, through, step);
      if (lane() >= step) through += earlier;
    }
    const float earlier = __shfl_up_sync(kFullWarp, through, 1);
    float start = offered_ + (lane() > 0 ? earlier : 0.0f);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (weights[i] > 0.0f && start <= threshold_) {
        pick_ = static_cast<Pick>(first_item + i) << 32 | __float_as_uint(threshold_ - start);
      }
      start += weights[i];
    }
    offered_ += __shfl_sync(kFullWarp, through, kWarpSize - 1);
  }

  __device__ void finish() { pick_ = warp_max(pick_); }
  __device__ int item() const { return pick_ >> 32; }
  __device__ float threshold_in_item() const { return __uint_as_float(pick_); }

 private:
  using Pick = unsigned long long;
  float threshold_;
  float offered_ = 0.0f;
  Pick pick_ = 0;
};

// One warp calls this.
__device__ inline int draw_column(const Span& weights, float threshold) {
  Draw column(threshold);
#pragma unroll
  for (int i = 0; i < kLaneColumns; i += kRunColumns) {
    column.offer<kRunColumns>(weights.value + i, weights.column(i));
  }
  column.finish();
  return column.item();
}

}  // namespace mtp
