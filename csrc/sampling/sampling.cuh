// What the samplers share: a request's settings, the scan that sums each row's weights, and the
// search for the logit at which top-k, top-p and min-p cut a row.
#pragma once

#include <cub/block/block_scan.cuh>

#include "sampling/batch.cuh"
#include "sampling/spans.cuh"

namespace mtp {

inline bool has_filters(const Sampling& sampling) {
  return sampling.top_ks.data || sampling.top_ps || sampling.top_k > 0 || sampling.top_p < 1.0f;
}

struct Settings {
  bool greedy;
  float scale;
  int64_t top_k;
  float top_p;
  float min_p = 0.0f;

  // A temperature below `coldest` is greedy too.
  __device__ Settings(const Sampling& sampling, int64_t request, float coldest = 0.0f) {
    const float temperature = sampling.temperatures ? pointer<float>(sampling.temperatures)[request]
                                                    : sampling.temperature;
    greedy = !(coldest > 0.0f ? temperature >= coldest : temperature > 0.0f);
    // The result is finite and above zero, so that its product with any gap between logits is a
    // number.
    scale = fminf(fmaxf(kLog2E / temperature, FLT_MIN), FLT_MAX);
    top_k = sampling.top_ks.data ? read(sampling.top_ks, request) : sampling.top_k;
    top_p = sampling.top_ps ? pointer<float>(sampling.top_ps)[request] : sampling.top_p;
  }
};

// A sampler's parameters extend these with settings(row).
struct ScannedRows {
  Values logits;
  Sampling sampling;
  Summary* spans;  // [rows, spans]
  float* cuts;     // [rows]; null if no request filters

  __device__ Softmax softmax(const Settings& settings, int64_t row) const {
    return {settings.scale, cuts ? cuts[row] : -FLT_MAX};
  }
};

// There is a warp for each span of each row.
template <typename Params>
__global__ void __launch_bounds__(kItemThreads) scan_rows_kernel(const Params p) {
  wait_for_previous_launch();
  release_next_launch();
  const SpanIndex index(spans_in(p.logits));
  if (!index.exists) return;
  const Span span(p.logits, index.row, index.span);
  const Settings settings = p.settings(index.row);
  const Summary summary = summarise(span, p.softmax(settings, index.row), settings.greedy);
  if (lane() == 0) p.spans[index.flat] = summary;
}

// A radix select by one block. Weights are integers, so the order of the atomics does not matter.
class CutSearch {
 public:
  static constexpr int kThreads = 1024;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kThreadBins = kBins / kThreads;
  static constexpr int kKnownSpans = 512;  // Their tops are kept, so that passes can skip them.
  using Total = unsigned long long;
  using Scan = cub::BlockScan<Total, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    // Shared memory adds 32 bits natively, and 64 only in a loop.
    uint32_t low[kBins];
    uint32_t carries[kBins];
    Scan::TempStorage scan;
    Total wanted;
    uint32_t prefix;
    uint32_t highest_top;
    uint32_t lowest_top;
    uint32_t kth_span_top;
    uint32_t span_tops[kKnownSpans];
  };

  __device__ CutSearch(const Values& logits, int64_t row, Shared& shared)
      : logits_(logits), row_(row), shared_(shared) {}

  // Returns the smallest logit that is kept.
  __device__ float run(const Settings& settings) {
    const bool has_top_k = settings.top_k > 0 && settings.top_k < logits_.matrix.columns;
    const bool has_top_p = settings.top_p < 1.0f;
    float cut = -FLT_MAX;
    if (settings.greedy || !(has_top_k || has_top_p || settings.min_p > 0.0f)) return cut;
    find_tops();
    const float top = float_of_rank(shared_.highest_top);
    if (!isfinite(top)) return cut;

    if (has_top_k) {
      // Every thread has a logit at least this large, so smaller ones need not be counted.
      if (settings.top_k <= kThreads) cut = fmaxf(cut, float_of_rank(shared_.lowest_top));
      cut = fmaxf(cut, kth_span_top(settings.top_k));
      cut = select(cut, [](float) { return 1u; }, [&](Total) { return settings.top_k; });
    }
    if (has_top_p) {
      constexpr float kWeightBits = 31.0f;
      const double share = fmaxf(settings.top_p, 0.0f);
      cut = select(
          fmaxf(cut, top - (kWeightBits + 1) / settings.scale),
          [&](float logit) {
            return __float2uint_rn(fast_exp2((logit - top) * settings.scale + kWeightBits));
          },
          [&](Total total) { return ceil(share * total); });
    }
    if (settings.min_p > 0.0f) {
      cut = fmaxf(cut, top + log2f(fminf(settings.min_p, 1.0f)) / settings.scale);
    }
    return cut;
  }

  // This may leave out spans that have no logit from `floor` upwards.
  template <typename Visit>
  __device__ void for_each_span(float floor, Visit visit) const {
    for (int span = threadIdx.x / kWarpSize; span < spans_in(logits_);
         span += kThreads / kWarpSize) {
      if (span < known_spans_ && shared_.span_tops[span] < rank_of(floor)) continue;
      visit(Span(logits_, row_, span));
    }
  }

 private:
  __device__ void find_tops() {
    if (threadIdx.x == 0) shared_.highest_top = 0, shared_.lowest_top = ~0u;
    __syncthreads();
    uint32_t top = rank_of(-INFINITY);
    for_each_span(-INFINITY, [&](const Span& span) {
      const uint32_t own = rank_of(span.lane_top()), index = span.lane_start / kSpanColumns;
      const uint32_t span_top = __reduce_max_sync(kFullWarp, own);
      if (lane() == 0 && index < kKnownSpans) shared_.span_tops[index] = span_top;
      top = max(top, own);
    });
    const uint32_t highest = __reduce_max_sync(kFullWarp, top);
    const uint32_t lowest = __reduce_min_sync(kFullWarp, top);
    if (lane() == 0)
      atomicMax(&shared_.highest_top, highest), atomicMin(&shared_.lowest_top, lowest);
    known_spans_ = min(spans_in(logits_), kKnownSpans);
    __syncthreads();
  }

  // At least k logits reach the result.
  __device__ float kth_span_top(int64_t k) {
    if (k > known_spans_) return -FLT_MAX;
    if (threadIdx.x < known_spans_) {
      const ArgmaxKey own = make_key(shared_.span_tops[threadIdx.x], threadIdx.x);
      int better = 0;
      for (int span = 0; span < known_spans_; ++span)
        better += make_key(shared_.span_tops[span], span) > own;
      if (better == k - 1) shared_.kth_span_top = own >> 32;
    }
    __syncthreads();
    return float_of_rank(shared_.kth_span_top);
  }

  // Returns the largest logit such that those from it upwards weigh wanted_of(total). Logits below
  // `floor` are left out.
  template <typename Weigh, typename Wanted>
  __device__ float select(float floor, Weigh weigh, Wanted wanted_of) {
    // Two digits cover every bit of a widened 16-bit value.
    const int digits = logits_.dtype == DType::kFloat32 ? 3 : 2;
    uint32_t prefix = 0;
    uint32_t known_bits = 0;
    Total wanted = 0;
    for (int digit = 0; digit < digits; ++digit) {
      const int shift = max(32 - (digit + 1) * kDigitBits, 0);

      // Weigh the logits that share the prefix, by their next digit.
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads)
        shared_.low[bin] = shared_.carries[bin] = 0;
      __syncthreads();
      for_each_span(floor, [&](const Span& span) {
#pragma unroll
        for (float logit : span.value) {
          if (logit < floor) continue;
          const uint32_t rank = rank_of(logit);
          if ((rank & known_bits) != prefix) continue;
          const uint32_t bin = (rank >> shift) % kBins;
          const uint32_t weight = weigh(logit);
          if (atomicAdd(&shared_.low[bin], weight) + weight < weight)
            atomicAdd(&shared_.carries[bin], 1);
        }
      });
      __syncthreads();

      // From the top, find the bin in which the running weight reaches what is wanted.
      const auto bin_of = [](int i) { return kBins - 1 - (threadIdx.x * kThreadBins + i); };
      Total weights[kThreadBins], above[kThreadBins], total;
#pragma unroll
      for (int i = 0; i < kThreadBins; ++i) {
        weights[i] = Total{shared_.carries[bin_of(i)]} << 32 | shared_.low[bin_of(i)];
      }
      Scan(shared_.scan).ExclusiveSum(weights, above, total);
      if (digit == 0) wanted = min(max(static_cast<Total>(wanted_of(total)), Total{1}), total);
#pragma unroll
      for (int i = 0; i < kThreadBins; ++i) {
        if (above[i] < wanted && wanted <= above[i] + weights[i]) {
          shared_.prefix = prefix | bin_of(i) << shift;
          shared_.wanted = wanted - above[i];
        }
      }
      __syncthreads();
      prefix = shared_.prefix;
      wanted = shared_.wanted;
      known_bits = ~0u << shift;
      floor = fmaxf(floor, float_of_rank(prefix));
    }
    return floor;
  }

  const Values& logits_;
  int64_t row_;
  Shared& shared_;
  int known_spans_ = 0;
};

}  // namespace mtp
