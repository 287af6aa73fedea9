// Spreads scores over bins, the best first.
#pragma once

#include "common/argmax_key.cuh"
#include "common/warp.cuh"

namespace mtp::topk {

constexpr int kDigitBits = 10;
constexpr int kBins = 1 << kDigitBits;
// Scores this large are masks or overflows, and would squeeze the others into one bin.
constexpr float kOrdinary = 60000.0f;

// The range leaves out scores of that size.
struct Range {
  float low, high;

  __device__ static Range empty() { return {kOrdinary, -kOrdinary}; }

  __device__ void include(float score) {
    if (fabsf(score) < kOrdinary) low = fminf(low, score), high = fmaxf(high, score);
  }

  __device__ Range of_warp() const {
    return {float_of_rank(__reduce_min_sync(kFullWarp, rank_of(low))),
            float_of_rank(__reduce_max_sync(kFullWarp, rank_of(high)))};
  }
};

// Equal bins between two scores. Whatever those are, a better score never gets a later bin, so a
// bad range costs only time. NaN and all above the range go first. All below it get bin kBins,
// which is never counted.
class LinearBins {
 public:
  __device__ LinearBins(float low, float high) : high_(high) {
    width_ = fmaxf(high - low, kNarrowest);
    scale_ = __fdividef(1.0f, width_);
  }

  // The result runs from 0 at the top of the range to 1 at its bottom.
  __device__ float depth(float score) const {
    return __saturatef(fmaf(score, -scale_, high_ * scale_));
  }
  __device__ static float first_depth(int bin) { return bin * (1.0f / kBins); }

  // A subnormal's bits are its multiple of 2^-149, so this rounds down without a conversion.
  __device__ int operator()(float score) const {
    return __float_as_int(__fmul_rz(depth(score), kBins * 0x1p-149f));
  }

  // Returns a little less than the lowest score in a bin.
  __device__ float below(int bin) const { return high_ - (bin + 1.1f) * (width_ / kBins); }

 private:
  static constexpr float kNarrowest = 1e-30f;
  float high_, width_, scale_;
};

}  // namespace mtp::topk
