// Rejection sampling from logits. No probability is written to memory: one read of the logits gives
// each row's normaliser, and only the row that a request draws from is read again.
#include "sampling/draw.cuh"
#include "sampling/sampling.cuh"

namespace mtp {
namespace {

constexpr int kJudgeThreads = 256;

struct SampledParams : ScannedRows {
  DraftBatch batch;
  Summary* rows;   // [rows]
  float2* masses;  // [requests, spans]: of the residual, and of the target

  __device__ Settings settings(int64_t row) const {
    return {sampling, Request::of_row(batch, row).index};
  }
};

// NaN counts as 0.
__device__ float uniform(const SampledParams& p, const Request& request, int column) {
  return __saturatef(read(p.sampling.uniforms, request.index, column));
}

// One row's distribution. With no temperature, or no finite top logit, the argmax has all of it.
struct Target {
  Summary summary;
  Softmax softmax;
  bool one_hot;
  float inverse_mass = 1.0f / summary.mass;

  __device__ Target(const Summary& summary, const Softmax& softmax, const Settings& settings)
      : summary(summary), softmax(softmax), one_hot(settings.greedy || !isfinite(summary.top())) {}

  __device__ float probability(float logit, int column) const {
    if (one_hot) return column == summary.token();
    return softmax.weight(logit, summary.top()) * inverse_mass;
  }
};

// There is a block for each row.
__global__ void __launch_bounds__(CutSearch::kThreads)
    sampled_cut_kernel(const __grid_constant__ SampledParams p) {
  __shared__ CutSearch::Shared shared;
  wait_for_previous_launch();
  release_next_launch();
  const float cut = CutSearch(p.logits, blockIdx.x, shared).run(p.settings(blockIdx.x));
  if (threadIdx.x == 0) p.cuts[blockIdx.x] = cut;
}

// There is a block for each request, and a warp for each row. Leaves the number of tokens in the
// counts.
__global__ void __launch_bounds__(kJudgeThreads) sampled_judge_kernel(const SampledParams p) {
  __shared__ int first_rejected;
  const Request request(p.batch, blockIdx.x);
  if (threadIdx.x == 0) first_rejected = request.drafts;
  wait_for_previous_launch();
  release_next_launch();
  __syncthreads();

  const Settings settings(p.sampling, request.index);
  const Values& draft_probs = p.sampling.draft_probs;
  for (int depth = threadIdx.x / kWarpSize; depth <= request.drafts;
       depth += kJudgeThreads / kWarpSize) {
    const int64_t row = request.first_row + depth;
    const int64_t draft = request.draft(p.batch, depth);
    const bool is_token = within(draft, p.logits.matrix.columns);
    const float logit = is_token ? read(p.logits, row, draft) : 0.0f;
    const float proposed =
        is_token && draft_probs.matrix.data
            ? read(draft_probs, request.generation * request.drafts + depth, draft)
            : 1.0f;
    const float bar = uniform(p, request, depth) * fmaxf(proposed, 0.0f);
    const Softmax softmax = p.softmax(settings, row);
    const int spans = spans_in(p.logits);
    const Target target(merge(p.spans + row * spans, spans, softmax), softmax, settings);
    if (lane() > 0) continue;
    p.rows[row] = target.summary;
    if (!is_token || !(bar < target.probability(logit, draft))) atomicMin(&first_rejected, depth);
  }
  __syncthreads();
  if (threadIdx.x == 0) pointer<int32_t>(p.batch.counts)[request.index] = first_rejected + 1;
}

// One span of the row that gives a request's last token.
struct LastRowSpan {
  Span weights;  // the target's probabilities, until subtract_draft()
  int64_t draft;
  int64_t draft_row;

  __device__ LastRowSpan(const SampledParams& p, const Request& request, int depth, int span)
      : weights(p.logits, request.first_row + depth, span),
        draft(request.draft(p.batch, depth)),
        draft_row(request.generation * request.drafts + depth) {
    const int64_t row = request.first_row + depth;
    const Settings settings(p.sampling, request.index);
    const Target target(p.rows[row], p.softmax(settings, row), settings);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      weights.value[i] = target.probability(weights.value[i], weights.column(i));
    }
  }

  // Leaves max(target - draft, 0), if a draft was rejected.
  __device__ void subtract_draft(const SampledParams& p, int span) {
    if (!within(draft, p.logits.matrix.columns)) return;
    if (p.sampling.draft_probs.matrix.data) {
      const Span proposed({DType::kFloat32, p.sampling.draft_probs.matrix}, draft_row, span);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        weights.value[i] = fmaxf(weights.value[i] - fmaxf(proposed.value[i], 0.0f), 0.0f);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        if (weights.column(i) == static_cast<int>(draft)) weights.value[i] = 0.0f;
      }
    }
  }

  __device__ float mass() const {
    float sum = 0.0f;
#pragma unroll
    for (float weight : weights.value) sum += weight;
    return warp_sum(sum);
  }
};

// There is a warp for each span of each request's last row.
__global__ void __launch_bounds__(kItemThreads) sampled_residual_kernel(const SampledParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const SpanIndex index(spans_in(p.logits));
  if (!index.exists) return;
  const Request request(p.batch, index.row);
  const int span = index.span;
  LastRowSpan last(p, request, pointer<int32_t>(p.batch.counts)[request.index] - 1, span);
  const float target_mass = last.mass();
  last.subtract_draft(p, span);
  const float residual_mass = last.mass();
  if (lane() == 0) p.masses[index.flat] = {residual_mass, target_mass};
}

// There is a warp for each request.
__global__ void __launch_bounds__(kItemThreads) sampled_draw_kernel(const SampledParams p) {
  wait_for_previous_launch();
  release_next_launch();
  if (warp_item() >= p.batch.accepted.rows) return;
  const Request request(p.batch, warp_item());
  const int count = pointer<int32_t>(p.batch.counts)[request.index];
  const float share = uniform(p, request, p.batch.drafts.columns);
  const int spans = spans_in(p.logits);
  const float2* masses = p.masses + request.index * spans;

  // Rounding can reject a draft where nothing is left over. The target itself then serves.
  float residual_mass = 0.0f, target_mass = 0.0f;
#pragma unroll 4
  for (int i = lane(); i < spans; i += kWarpSize) {
    residual_mass += masses[i].x;
    target_mass += masses[i].y;
  }
  residual_mass = warp_sum(residual_mass);
  const bool from_residual = residual_mass > 0.0f;

  // Draw a span, then a column in it.
  Draw span(share * (from_residual ? residual_mass : warp_sum(target_mass)));
  for (int first = 0; first < spans; first += kWarpSize) {
    const int i = first + lane();
    const float mass = i >= spans ? 0.0f : (from_residual ? masses[i].x : masses[i].y);
    span.offer<1>(&mass, i);
  }
  span.finish();
  LastRowSpan last(p, request, count - 1, span.item());
  if (from_residual) last.subtract_draft(p, span.item());
  write_accepted(p.batch, request, count, draw_column(last.weights, span.threshold_in_item()));
}

}  // namespace

void accept_drafts_sampled(const CudaStream& stream, const Values& logits, const DraftBatch& batch,
                           const Sampling& sampling, Address scratch) {
  const int64_t rows = logits.matrix.rows;
  const int64_t requests = batch.accepted.rows;
  const int spans = spans_in(logits);
  SampledParams p{{logits, sampling, pointer<Summary>(scratch)}, batch};
  p.rows = p.spans + rows * spans;
  p.masses = reinterpret_cast<float2*>(p.rows + rows);
  if (has_filters(sampling)) {
    p.cuts = reinterpret_cast<float*>(p.masses + requests * spans);
    launch(stream, {dim3(rows), CutSearch::kThreads}, sampled_cut_kernel, p);
  }
  launch(stream, SpanIndex::shape(rows, spans), scan_rows_kernel<SampledParams>, p);
  launch(stream, {dim3(requests), kJudgeThreads}, sampled_judge_kernel, p);
  launch(stream, SpanIndex::shape(requests, spans), sampled_residual_kernel, p);
  launch(stream, warp_for_each(requests), sampled_draw_kernel, p);
}

int64_t accept_scratch_bytes(int64_t rows, int64_t columns) {
  const int64_t spans = ceil_div<int64_t>(columns, kSpanColumns);
  return rows * ((spans + 1) * sizeof(Summary) + spans * sizeof(float2) + sizeof(float));
}

}  // namespace mtp
