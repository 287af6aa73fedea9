// Finds where the filters cut a row of logits, and the best noisy score among those that are left.
#include "sampling/gumbel.cuh"
#include "sampling/typical.cuh"

namespace mtp {
namespace {

struct GumbelParams {
  Values logits;
  Sampling sampling;
  GumbelFilters filters;
  const int64_t* counters;
  uint32_t request_rows;
  int64_t* tokens;
};

// There is a block for each row.
__global__ void __launch_bounds__(CutSearch::kThreads)
    gumbel_sample_kernel(const __grid_constant__ GumbelParams p) {
  using Reduce = cub::BlockReduce<ArgmaxKey, CutSearch::kThreads>;
  __shared__ CutSearch::Shared shared;
  __shared__ Reduce::TempStorage storage;
  wait_for_previous_launch();
  release_next_launch();
  const uint32_t row = blockIdx.x, request = row / p.request_rows;
  Settings settings(p.sampling, request);
  settings.min_p = pointer<float>(p.filters.min_ps)[request];
  CutSearch search(p.logits, row, shared);
  float cut = search.run(settings);
  if (!settings.greedy && p.filters.alpha > 0.0f && p.filters.threshold > 0.0f) {
    cut = typical_cut(search, {settings.scale, cut}, p.filters.alpha, p.filters.threshold);
  }

  const RowNoise noise(p.counters[row], pointer<float>(p.sampling.temperatures)[request]);
  ArgmaxKey best = make_key(rank_of(-INFINITY), 0);
  search.for_each_span(cut, [&](const Span& span) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      if (span.value[i] < cut) continue;
      const float score = noise.score(span.value[i], span.column(i));
      best = max(best, make_key(rank_of(score), span.column(i)));
    }
  });
  best = Reduce(storage).Reduce(best, [](ArgmaxKey a, ArgmaxKey b) { return max(a, b); });
  if (threadIdx.x == 0) p.tokens[row] = index_of(best);
}

}  // namespace

void gumbel_sample(const CudaStream& stream, const Values& logits, const Sampling& sampling,
                   const GumbelFilters& filters, Address counters, int request_rows,
                   Address tokens) {
  launch(stream, {dim3(logits.matrix.rows), CutSearch::kThreads}, gumbel_sample_kernel,
         GumbelParams{logits, sampling, filters, pointer<int64_t>(counters),
                      static_cast<uint32_t>(request_rows), pointer<int64_t>(tokens)});
}

}  // namespace mtp
