// Gumbel noise that depends on nothing but a counter and a token id. The same arithmetic is in
// mtp_ops/ops/sampling/add_gumbel_noise.py.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

// Returns the high half of SplitMix64's output number `index`, before its last shift.
__device__ inline uint32_t random_bits(uint64_t index) {
  uint64_t state = index * 0x9e3779b97f4a7c15ull;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
  return (state ^ state >> 27) * 0x94d049bb133111ebull >> 32;
}

// The bits give 1 - U, so that the large results, which win, keep all 32 of them.
__device__ inline float gumbel(uint32_t bits) {
  const float tail = fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  // The fast logarithm has an absolute error, which near 1 would swamp its result.
  const float series = tail * fmaf(tail, fmaf(tail, fmaf(tail, 0.25f, 1.0f / 3), 0.5f), 1.0f);
  return -__logf(tail < 0x1p-5f ? series : -__logf(1.0f - tail));
}

// The noise of one row of logits.
class RowNoise {
 public:
  __device__ RowNoise(int64_t counter, float temperature)
      : counter_(counter), scale_(fminf(fmaxf(temperature, 0.0f), kHottest)) {}
  __device__ RowNoise(const Noise& noise, int64_t row)
      : RowNoise(pointer<int64_t>(noise.counters)[row], pointer<float>(noise.temperatures)[row]) {}

  __device__ float score(float logit, int64_t token) const {
    return fmaf(scale_, gumbel(random_bits(counter_ + token)), logit);
  }

 private:
  static constexpr float kHottest = 1e30f;  // Its product with any noise is finite.

  uint64_t counter_;
  float scale_;
};

__device__ inline int64_t token_of(const Noise& noise, int64_t column) {
  return noise.d2t ? column + pointer<int64_t>(noise.d2t)[column] : column;
}

}  // namespace mtp
