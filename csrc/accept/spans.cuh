// A row of logits is cut into spans, each of which one warp holds in registers. Summaries of the
// spans give the row's argmax and softmax from a single read, in a fixed order of summation.
#pragma once

#include <cfloat>

#include "common/argmax_key.cuh"
#include "common/warp.cuh"

namespace mtp {

constexpr int kRunColumns = 8;  // adjacent columns that one lane holds
constexpr int kRuns = 4;
constexpr int kLaneColumns = kRuns * kRunColumns;
constexpr int kSpanColumns = kWarpSize * kLaneColumns;

__host__ __device__ inline int spans_in(const Values& values) {
  return ceil_div<int>(values.matrix.columns, kSpanColumns);
}

__device__ inline float read(const Values& values, int64_t row, int64_t column) {
  const Matrix& matrix = values.matrix;
  const int64_t at = row * matrix.row_stride + column * matrix.column_stride;
  if (values.dtype == DType::kFloat32) return pointer<float>(matrix.data)[at];
  if (values.dtype == DType::kFloat16) return pointer<__half>(matrix.data)[at];
  return pointer<__nv_bfloat16>(matrix.data)[at];
}

// Columns past the row's end hold -inf.
struct Span {
  float value[kLaneColumns];
  int lane_start;

  __device__ Span(const Values& values, int64_t row, int span)
      : lane_start(span * kSpanColumns + lane() * kRunColumns) {
    if (values.dtype == DType::kFloat32) {
      load<float>(values.matrix, row, span);
    } else if (values.dtype == DType::kFloat16) {
      load<__half>(values.matrix, row, span);
    } else {
      load<__nv_bfloat16>(values.matrix, row, span);
    }
  }

  __device__ static constexpr int offset(int i) {
    return i / kRunColumns * kWarpSize * kRunColumns + i % kRunColumns;
  }
  __device__ int column(int i) const { return lane_start + offset(i); }

  // This lane's largest value, or NaN if it has one.
  __device__ float lane_top() const {
    float top = value[0];
#pragma unroll
    for (float other : value) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(other));
    return top;
  }

 private:
  template <typename T>
  __device__ void load(const Matrix& matrix, int64_t row, int span) {
    using Run = Pack<T, kRunColumns>;
    const T* start = pointer<T>(matrix.data) + row * matrix.row_stride;
    const int width = matrix.columns;
    const bool whole_runs = width % kRunColumns == 0 || (span + 1) * kSpanColumns <= width;
    if (whole_runs && matrix.column_stride == 1 &&
        reinterpret_cast<Address>(start) % kVectorBytes == 0) {
      Run runs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int first = min(column(run * kRunColumns), width - kRunColumns);
        runs[run] = *reinterpret_cast<const Run*>(start + first);
      }
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) value[i] = runs[i / kRunColumns].get(i % kRunColumns);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        value[i] = start[min(column(i), width - 1) * matrix.column_stride];
      }
    }
    if ((span + 1) * kSpanColumns <= width) return;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      if (column(i) >= width) value[i] = -INFINITY;
    }
  }
};

// How logits become weights.
struct Softmax {
  float scale = kLog2E;  // over the temperature
  float cut = -FLT_MAX;  // smaller logits have no weight

  __device__ float weight(float logit, float top) const {
    return logit >= cut ? fast_exp2((logit - top) * scale) : 0.0f;
  }
};

// Of a span or a row.
struct alignas(16) Summary {
  ArgmaxKey best;
  float mass;  // the sum of weights, where the best logit has weight 1
  int ahead;   // logits that beat the draft's; relaxed acceptance only

  __device__ float top() const { return float_of_rank(best >> 32); }
  __device__ int token() const { return ~static_cast<uint32_t>(best); }
};

__device__ inline Summary summarise(const Span& span, const Softmax& softmax) {
  const float lane_top = span.lane_top();
  int offset = 0;
#pragma unroll
  for (int i = kLaneColumns - 1; i >= 0; --i) {
    if (span.value[i] == lane_top) offset = Span::offset(i);
  }
  if (isnan(lane_top)) {
#pragma unroll
    for (int i = kLaneColumns - 1; i >= 0; --i) {
      if (isnan(span.value[i])) offset = Span::offset(i);
    }
  }
  Summary summary{warp_max(make_key(rank_of(lane_top), span.lane_start + offset)), 0.0f, 0};
  const float top = summary.top();
#pragma unroll
  for (float logit : span.value) summary.mass += softmax.weight(logit, top);
  summary.mass = warp_sum(summary.mass);
  return summary;
}

// By one warp.
__device__ inline Summary merge(const Summary* spans, int count, const Softmax& softmax) {
  Summary row{};
#pragma unroll 4
  for (int i = lane(); i < count; i += kWarpSize) row.best = max(row.best, spans[i].best);
  row.best = warp_max(row.best);
#pragma unroll 4
  for (int i = lane(); i < count; i += kWarpSize) {
    const Summary span = spans[i];
    row.mass += span.mass * softmax.weight(span.top(), row.top());
    row.ahead += span.ahead;
  }
  return {row.best, warp_sum(row.mass), warp_sum(row.ahead)};
}

}  // namespace mtp
