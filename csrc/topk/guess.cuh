// Guesses where a row's k-th score lies. Every block of a cluster comes to the same guess.
#pragma once

#include "common/argmax_key.cuh"
#include "common/ids.cuh"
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

// If k distinct columns are hinted, the cut is no lower than the worst of their scores.
template <typename T>
class Hint {
 public:
  // The hinted columns have moved on by `shift`.
  __device__ Hint(const Row<T>& row, const Ids& columns, int request, int shift)
      : row_(row), columns_(columns), request_(request), shift_(shift) {
    // A probe is only a guess, so an int64's low word will do. Widening would wait for the load.
    const int64_t at = request * columns.row_stride +
                       (columns.columns * lane() / kWarpSize) * columns.column_stride;
    if (columns.data) probed_column_ = pointer<int32_t>(columns.data)[at << columns.is_int64];
  }

  // Call this once other loads are on their way, since it waits for the column.
  __device__ void probe() {
    if (columns_.data) probe_ = score_of(probed_column_);
  }

  // The whole block calls this. Most hints hold some score below the sample's threshold, and a few
  // probes then spare the reading of the rest. `worst` is in shared memory, with all bits set.
  __device__ float raise(float threshold, uint32_t* worst) const {
    const bool all_alike = __all_sync(kFullWarp, probe_ == __shfl_sync(kFullWarp, probe_, 0));
    if (all_alike || __any_sync(kFullWarp, probe_ <= threshold)) return threshold;
    uint32_t rank = ~0u;
#pragma unroll 4
    for (int i = threadIdx.x; i < columns_.columns; i += blockDim.x)
      rank = min(rank, rank_of(score_of(read(columns_, request_, i))));
    atomicMin(worst, rank);
    __syncthreads();
    const float floor = float_of_rank(*worst);
    return floor > threshold && floor < kOrdinary ? floor : threshold;
  }

 private:
  __device__ float score_of(int64_t column) const {
    if (column < -shift_ || column >= row_.length - shift_) return -INFINITY;
    return row_.scores[column + shift_];
  }

  Row<T> row_;
  const Ids& columns_;
  int request_, shift_;
  int32_t probed_column_ = 0;
  float probe_ = -INFINITY;
};

}  // namespace mtp::topk
