// Draws a token from each row of logits. Every filter is a cut: a logit below which none is drawn.
#include "sampling/draw.cuh"
#include "sampling/typical.cuh"

namespace mtp {
namespace {

constexpr float kColdest = 1e-6f;  // mirrored in mtp_ops/ops/sampling/sample_targets.py

struct TargetParams : ScannedRows {
  Typical typical;
  uint32_t request_rows;
  int64_t* tokens;

  __device__ Settings settings(uint32_t row) const {
    return {sampling, row / request_rows, kColdest};
  }
};

// There is a block for each row.
__global__ void __launch_bounds__(CutSearch::kThreads)
    targets_cut_kernel(const __grid_constant__ TargetParams p) {
  __shared__ CutSearch::Shared shared;
  wait_for_previous_launch();
  release_next_launch();
  const Typical& typical = p.typical;
  const uint32_t request = blockIdx.x / p.request_rows;
  const float alpha = typical.alphas ? pointer<float>(typical.alphas)[request] : typical.alpha;
  const float threshold =
      typical.thresholds ? pointer<float>(typical.thresholds)[request] : typical.threshold;
  const Settings settings = p.settings(blockIdx.x);
  CutSearch search(p.logits, blockIdx.x, shared);
  float cut = search.run(settings);
  if (!settings.greedy && alpha > 0.0f && threshold > 0.0f) {
    cut = typical_cut(search, {settings.scale, cut}, alpha, threshold);
  }
  if (threadIdx.x == 0) p.cuts[blockIdx.x] = cut;
}

// One warp draws a span, then a column in it.
__device__ int draw_token(const TargetParams& p, int64_t row, const Softmax& softmax,
                          const Summary& whole) {
  const int spans = spans_in(p.logits);
  const Summary* summaries = p.spans + row * spans;
  // The threshold lies just below, so that a running sum which reaches the number exactly still
  // counts.
  const float share = __saturatef(read(p.sampling.uniforms, row, 0));
  Draw span(nextafterf(share * whole.mass, 0.0f));
  for (int first = 0; first < spans; first += kWarpSize) {
    const int i = first + lane();
    const float mass =
        i < spans ? summaries[i].mass * softmax.weight(summaries[i].top(), whole.top()) : 0.0f;
    span.offer<1>(&mass, i);
  }
  span.finish();
  Span weights(p.logits, row, span.item());
#pragma unroll
  for (float& value : weights.value) value = softmax.weight(value, whole.top());
  return draw_column(weights, span.threshold_in_item());
}

// There is a warp for each row.
__global__ void __launch_bounds__(kItemThreads) targets_draw_kernel(const TargetParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const int64_t row = warp_item();
  if (row >= p.logits.matrix.rows) return;
  const Settings settings = p.settings(row);
  const Softmax softmax = p.softmax(settings, row);
  const Summary whole = merge(p.spans + row * spans_in(p.logits), spans_in(p.logits), softmax);
  const bool one_hot = settings.greedy || !isfinite(whole.top());
  const int token = one_hot ? whole.token() : draw_token(p, row, softmax, whole);
  if (lane() == 0) p.tokens[row] = token;
}

}  // namespace

void sample_targets(const CudaStream& stream, const Values& logits, const Sampling& sampling,
                    const Typical& typical, int request_rows, Address tokens, Address scratch) {
  const int64_t rows = logits.matrix.rows;
  const int spans = spans_in(logits);
  TargetParams p{{logits, sampling, pointer<Summary>(scratch)},
                 typical,
                 static_cast<uint32_t>(request_rows),
                 pointer<int64_t>(tokens)};
  if (has_filters(sampling) || typical.thresholds || typical.threshold > 0.0f) {
    p.cuts = reinterpret_cast<float*>(p.spans + rows * spans);
    launch(stream, {dim3(rows), CutSearch::kThreads}, targets_cut_kernel, p);
  }
  launch(stream, SpanIndex::shape(rows, spans), scan_rows_kernel<TargetParams>, p);
  launch(stream, warp_for_each(rows), targets_draw_kernel, p);
}

}  // namespace mtp
