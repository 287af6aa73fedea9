// A row of logits is cut into spans, each of which one warp holds in registers. Summaries of the
// spans give the row's argmax and softmax from a single read, in a fixed order of summation.
#pragma once

#include <cfloat>

#include "common/argmax_key.cuh"
#include "common/values.cuh"
#include "common/warp.cuh"

namespace mtp {

constexpr int kRunColumns = 8;  // adjacent columns that one lane holds
constexpr int kRuns = 4;
constexpr int kLaneColumns = kRuns * kRunColumns;
constexpr int kSpanColumns = kWarpSize * kLaneColumns;

__host__ __device__ inline int spans_in(const Values& values) {
  return ceil_div<int>(values.matrix.columns, kSpanColumns);
}

// This serves kernels with a warp for each span of each row. No block has spans of two rows.
struct SpanIndex {
  uint32_t row;
  int span;
  bool exists;
  int64_t flat;

  static LaunchShape shape(int64_t rows, int spans) {
    return {dim3(rows * ceil_div(spans, kItemWarps)), kItemThreads};
  }

  __device__ explicit SpanIndex(int spans) {
    const uint32_t blocks = ceil_div(spans, kItemWarps);
    row = blockIdx.x / blocks;
    span = (blockIdx.x - row * blocks) * kItemWarps + threadIdx.x / kWarpSize;
    exists = span < spans;
    flat = int64_t{row} * spans + span;
  }
};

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

  // Returns this lane's largest value, or NaN if it has one.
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

// This summarises a span or a row.
struct alignas(16) Summary {
  ArgmaxKey best;
  float mass;  // the sum of weights, where the best logit has weight 1
  int ahead;   // logits that beat the draft's; relaxed acceptance only

  __device__ float top() const { return float_of_rank(best >> 32); }
  __device__ int token() const { return index_of(best); }
};

// One warp finds the first column that holds `top`, the span's largest value or NaN.
__device__ inline uint32_t column_of(const Span& span, float top) {
  constexpr uint32_t kNowhere = 1u << 31;
  uint32_t offset = kNowhere;
  if (isnan(top)) {
#pragma unroll
    for (int i = kLaneColumns - 1; i >= 0; --i)
      offset = isnan(span.value[i]) ? Span::offset(i) : offset;
  } else {
#pragma unroll
    for (int i = kLaneColumns - 1; i >= 0; --i)
      offset = span.value[i] == top ? Span::offset(i) : offset;
  }
  return __reduce_min_sync(kFullWarp, span.lane_start + offset);
}

// Unless `needs_token` is set, a finite best logit is given without its column.
__device__ inline Summary summarise(const Span& span, const Softmax& softmax, bool needs_token) {
  const uint32_t rank = __reduce_max_sync(kFullWarp, rank_of(span.lane_top()));
  const float top = float_of_rank(rank);
  Summary summary{make_key(rank, needs_token || !isfinite(top) ? column_of(span, top) : 0), 0.0f,
                  0};
#pragma unroll
  for (float logit : span.value) summary.mass += softmax.weight(logit, top);
  summary.mass = warp_sum(summary.mass);
  return summary;
}

// One warp calls this.
__device__ inline Summary merge(const Summary* spans, int count, const Softmax& softmax) {
  constexpr int kLoadsInFlight = 4;
  Summary row{make_key(rank_of(-INFINITY), ~0u), 0.0f, 0};
  for (int first = lane(); first - lane() < count; first += kLoadsInFlight * kWarpSize) {
    Summary held[kLoadsInFlight];
    ArgmaxKey best = row.best;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      held[i] = spans[min(first + i * kWarpSize, count - 1)];
      best = max(best, held[i].best);
    }
    const float earlier_top = row.top();
    row.best = warp_max(best);
    row.mass *= softmax.weight(earlier_top, row.top());
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize >= count) continue;
      row.mass += held[i].mass * softmax.weight(held[i].top(), row.top());
      row.ahead += held[i].ahead;
    }
  }
  return {row.best, warp_sum(row.mass), __reduce_add_sync(kFullWarp, row.ahead)};
}

}  // namespace mtp
