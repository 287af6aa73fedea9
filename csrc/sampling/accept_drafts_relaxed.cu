// Relaxed acceptance. A draft is among the top k if fewer than k logits beat its own, so a count
// takes the place of a top-k.
#include "sampling/batch.cuh"
#include "sampling/spans.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;

struct RelaxedParams {
  Values logits;
  DraftBatch batch;
  Relaxation relaxation;
  Summary* spans;  // [rows, spans]
};

// There is a warp for each span of each row.
__global__ void __launch_bounds__(kItemThreads) relaxed_scan_kernel(const RelaxedParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const SpanIndex index(spans_in(p.logits));
  if (!index.exists) return;
  const int64_t row = index.row;
  const Request request = Request::of_row(p.batch, row);
  const int64_t draft = request.draft(p.batch, row - request.first_row);
  const Span span(p.logits, row, index.span);
  const float drafted = within(draft, p.logits.matrix.columns) ? read(p.logits, row, draft) : NAN;

  Summary summary = summarise(span, Softmax{}, true);
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const bool wins_tie = span.column(i) < static_cast<int>(draft);
    summary.ahead += wins_tie ? span.value[i] >= drafted : span.value[i] > drafted;
  }
  summary.ahead = __reduce_add_sync(kFullWarp, summary.ahead);
  if (lane() == 0) p.spans[index.flat] = summary;
}

struct RowVerdict {
  int64_t draft;
  int best;
  float best_probability;
  float draft_probability;  // NaN unless the draft is among the top k
};

// One warp calls this.
__device__ RowVerdict judge_row(const RelaxedParams& p, const Request& request, int depth) {
  const int64_t row = request.first_row + depth;
  const int64_t draft = request.draft(p.batch, depth);
  const float drafted = within(draft, p.logits.matrix.columns) ? read(p.logits, row, draft) : NAN;
  const Summary summary = merge(p.spans + row * spans_in(p.logits), spans_in(p.logits), Softmax{});
  const bool near =
      summary.ahead < p.relaxation.top_k && isfinite(summary.top()) && isfinite(drafted);
  return {draft, summary.token(), 1.0f / summary.mass,
          near ? Softmax{}.weight(drafted, summary.top()) / summary.mass : NAN};
}

__device__ float delta_after(const Relaxation& relaxation, int64_t token, float delta) {
  if (token == relaxation.begin_think) return relaxation.relaxed_delta;
  return token == relaxation.end_think ? 0.0f : delta;
}

__device__ void write_delta(const Values& deltas, int64_t slot, float delta) {
  const int64_t at = slot * deltas.matrix.row_stride;
  if (deltas.dtype == DType::kFloat32) pointer<float>(deltas.matrix.data)[at] = delta;
  if (deltas.dtype == DType::kFloat16) pointer<__half>(deltas.matrix.data)[at] = delta;
  if (deltas.dtype == DType::kBFloat16) pointer<__nv_bfloat16>(deltas.matrix.data)[at] = delta;
}

// There is a block for each request.
__global__ void __launch_bounds__(kThreads) relaxed_walk_kernel(const RelaxedParams p) {
  __shared__ RowVerdict rows[kMaxRequestRows];
  __shared__ int last_marker;
  const Relaxation& relaxation = p.relaxation;
  const Request request(p.batch, blockIdx.x);
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x == 0) last_marker = -1;
  wait_for_previous_launch();
  release_next_launch();
  __syncthreads();

  // Judge the rows, and find the last marker in a context request's prompt.
  const int64_t slot = read(relaxation.slots, request.index);
  for (int depth = warp; depth <= request.drafts; depth += kThreads / kWarpSize) {
    const RowVerdict verdict = judge_row(p, request, depth);
    if (lane() == 0) rows[depth] = verdict;
  }
  const bool is_context = request.generation < 0;
  if (is_context && relaxation.offsets) {
    const int64_t* bounds = pointer<int64_t>(relaxation.offsets) + request.index;
    const int64_t end = min(bounds[1], relaxation.input_ids.rows);
    for (int64_t at = bounds[0] + threadIdx.x; at < end; at += kThreads) {
      const int64_t token = read(relaxation.input_ids, at);
      if (token == relaxation.begin_think || token == relaxation.end_think) {
        atomicMax(&last_marker, static_cast<int>(at));
      }
    }
  }
  __syncthreads();
  if (warp > 0) return;
  if (!within(slot, relaxation.deltas.matrix.rows)) {
    return write_accepted(p.batch, request, 0, kNoToken);
  }

  // Walk the drafts, each marker taking effect at once. All lanes do the same.
  float delta = read(relaxation.deltas, slot, 0);
  if (last_marker >= 0)
    delta = delta_after(relaxation, read(relaxation.input_ids, last_marker), delta);
  int depth = 0;
  for (; depth < request.drafts; ++depth) {
    const RowVerdict& row = rows[depth];
    const bool near = delta > 0.0f && row.draft_probability >= row.best_probability - delta;
    if (row.draft != row.best && !near) break;
    delta = delta_after(relaxation, row.draft, delta);
  }
  const bool prompt_goes_on = is_context && relaxation.next_chunk_tokens.data &&
                              read(relaxation.next_chunk_tokens, request.index) >= 0;
  if (!prompt_goes_on) delta = delta_after(relaxation, rows[depth].best, delta);
  __syncwarp();
  if (lane() == 0) write_delta(relaxation.deltas, slot, delta);
  write_accepted(p.batch, request, depth + 1, rows[depth].best);
}

}  // namespace

void accept_drafts_relaxed(const CudaStream& stream, const Values& logits, const DraftBatch& batch,
                           const Relaxation& relaxation, Address scratch) {
  require(batch.accepted.columns <= kMaxRequestRows, "a request has too many drafts");
  const RelaxedParams params{logits, batch, relaxation, pointer<Summary>(scratch)};
  launch(stream, SpanIndex::shape(logits.matrix.rows, spans_in(logits)), relaxed_scan_kernel,
         params);
  launch(stream, {dim3(batch.accepted.rows), kThreads}, relaxed_walk_kernel, params);
}

}  // namespace mtp
