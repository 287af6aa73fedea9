// Guesses where a row's k-th score lies. Every block of a cluster comes to the same guess.
#pragma once

#include "common/argmax_key.cuh"
#include "topk/histogram.cuh"
#include "topk/sources.cuh"
#include "topk/topk.h"

namespace mtp::topk {

// Below this, a row has too few whole vectors to guess from.
constexpr int kShortestGuessed = 256;

// The range comes from one vector for each lane, spread over the row. Each warp finds it alone,
// without a barrier.
template <typename T>
class Glance {
 public:
  __device__ explicit Glance(const Row<T>& row)
      : vector_(*row.vector(1 + (2ll * lane() + 1) * (row.vectors() - 2) / (2 * kWarpSize))) {}

  __device__ Range range() const {
    constexpr float kRoomAbove = 0.5f, kRoomBelow = 0.1f;  // the cut may lie outside so few scores
    Range range = Range::empty();
#pragma unroll
    for (int i = 0; i < Row<T>::kSize; ++i) range.include(vector_.get(i));
    const auto [low, high] = range.of_warp();
    return {low - kRoomBelow * (high - low), high + kRoomAbove * (high - low)};
  }

 private:
  typename Row<T>::Vector vector_;
};

// The sample takes one vector in every `spacing`, at a place that varies so that no period in the
// row can hide.
template <typename T>
class Sample {
  using Vector = typename Row<T>::Vector;

 public:
  __device__ Sample(const Row<T>& row, int spacing)
      : row_(row), spacing_(spacing), vectors_(over_power_of_two(row.vectors() - 2, spacing)) {
    if (threadIdx.x < vectors_) first_ = load(threadIdx.x);
  }

  // Returns a rank in the sample such that, in all but about one row in 100,000, k of the row's are
  // as good.
  __device__ int safe_rank(int k) const {
    constexpr float kDeviations = 4.25f, kSkew = 3.0f;
    const float expected = __fdividef(k, spacing_);
    return expected + kDeviations * sqrtf(expected) + kSkew;
  }

  __device__ void count(const LinearBins& bins, Histogram& histogram) const {
    Vector vector = first_;
#pragma unroll 1
    for (int index = threadIdx.x; index < vectors_; index += blockDim.x) {
      Vector next = vector;
      if (index + blockDim.x < vectors_) next = load(index + blockDim.x);
#pragma unroll
      for (int i = 0; i < Row<T>::kSize; ++i) histogram.add(bins(vector.get(i)));
      vector = next;
    }
  }

 private:
  __device__ Vector load(int index) const {
    constexpr uint32_t kScatter = 0x9e3779b9;
    return *row_.vector(1 + index * spacing_ + __umulhi(index * kScatter, spacing_));
  }

  Row<T> row_;
  int spacing_, vectors_;
  Vector first_{};
};

}  // namespace mtp::topk
