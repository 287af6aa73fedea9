// A row's k best logits and their log-softmax. They lie in the k spans with the best tops, so only
// those are read twice.
#include "sampling/spans.cuh"
#include "tree/ranking.cuh"
#include "tree/tree.h"

namespace mtp {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
// The best span gives at most k, the next at most k - 1, and so on.
constexpr int kMaxCandidates = kMaxBranching * (kMaxBranching + 1) / 2;

struct TopkParams {
  Values logits;
  int k;
  Summary* spans;  // [rows, spans]
  float* logprobs;
  int64_t* ids;
};

// There is a warp for each span of each row.
__global__ void __launch_bounds__(kItemThreads) topk_scan_kernel(const TopkParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const SpanIndex index(spans_in(p.logits));
  if (!index.exists) return;
  const Summary summary = summarise(Span(p.logits, index.row, index.span), Softmax{}, false);
  if (lane() == 0) p.spans[index.flat] = summary;
}

struct Shared {
  ArgmaxKey candidates[kMaxCandidates];  // of spans at first, then of columns
  ArgmaxKey best_spans[kMaxBranching];
  Summary row;
  int count;
};
static_assert(kThreads + kMaxBranching <= kMaxCandidates);

// Sorts the best spans into shared memory, and returns their number.
__device__ int choose_spans(const TopkParams& p, Shared& shared) {
  const int spans = spans_in(p.logits);
  const Summary* summaries = p.spans + int64_t{blockIdx.x} * spans;
  int chosen = 0;
  for (int first = 0; first < spans; first += kThreads) {
    const int fresh = min(kThreads, spans - first), span = first + threadIdx.x;
    if (span < spans) shared.candidates[threadIdx.x] = make_key(summaries[span].best >> 32, span);
    if (threadIdx.x < chosen)
      shared.candidates[fresh + threadIdx.x] = shared.best_spans[threadIdx.x];
    __syncthreads();
    for (int i = threadIdx.x; i < fresh + chosen; i += kThreads) {
      const int place = keys_above(shared.candidates[i], shared.candidates, fresh + chosen);
      if (place < p.k) shared.best_spans[place] = shared.candidates[i];
    }
    if (first == 0 && threadIdx.x / kWarpSize == kWarps - 1) {
      const Summary row = merge(summaries, spans, Softmax{});
      if (lane() == 0) shared.row = row;
    }
    chosen = min(fresh + chosen, p.k);
    __syncthreads();
  }
  return chosen;
}

// One warp finds a span's best `most` columns, but none that loses to the span with key `bar`.
__device__ void offer_columns(const TopkParams& p, Shared& shared, int index, int most,
                              ArgmaxKey bar) {
  const Span span(p.logits, blockIdx.x, index);
  uint32_t ranks[kLaneColumns];
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) ranks[i] = rank_of(span.value[i]);
  for (; most > 0; --most) {
    uint32_t top = 0, first = ~0u;
#pragma unroll
    for (uint32_t rank : ranks) top = max(top, rank);
    top = __reduce_max_sync(kFullWarp, top);
    if (make_key(top, index) < bar) return;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      first = min(first, ranks[i] == top ? span.column(i) : ~0u);
    first = __reduce_min_sync(kFullWarp, first);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) ranks[i] = span.column(i) == first ? 0 : ranks[i];
    if (lane() == 0) shared.candidates[atomicAdd(&shared.count, 1)] = make_key(top, first);
  }
}

// There is a block for each row.
__global__ void __launch_bounds__(kThreads) topk_pick_kernel(const __grid_constant__ TopkParams p) {
  __shared__ Shared shared;
  if (threadIdx.x == 0) shared.count = 0;
  wait_for_previous_launch();
  release_next_launch();
  const int chosen = choose_spans(p, shared);

  const ArgmaxKey bar = chosen == p.k ? shared.best_spans[chosen - 1] : 0;
  for (int place = threadIdx.x / kWarpSize; place < chosen; place += kWarps) {
    offer_columns(p, shared, index_of(shared.best_spans[place]), p.k - place, bar);
  }
  __syncthreads();

  // Columns past the row's end lose to all others, so they are never written.
  const float top = shared.row.top(), normaliser = logf(shared.row.mass);
  for (int i = threadIdx.x; i < shared.count; i += kThreads) {
    const ArgmaxKey key = shared.candidates[i];
    const int place = keys_above(key, shared.candidates, shared.count);
    if (place >= p.k) continue;
    const int64_t at = int64_t{blockIdx.x} * p.k + place;
    p.ids[at] = index_of(key);
    p.logprobs[at] = isfinite(top) ? fminf(float_of_rank(key >> 32) - top - normaliser, 0.0f) : NAN;
  }
}

}  // namespace

void topk_logprobs(const CudaStream& stream, const Values& logits, int k, Address logprobs,
                   Address ids, Address scratch) {
  require(k <= kMaxBranching, "k is too large");
  const TopkParams params{logits, k, pointer<Summary>(scratch), pointer<float>(logprobs),
                          pointer<int64_t>(ids)};
  launch(stream, SpanIndex::shape(logits.matrix.rows, spans_in(logits)), topk_scan_kernel, params);
  launch(stream, {dim3(logits.matrix.rows), kThreads}, topk_pick_kernel, params);
}

}  // namespace mtp
