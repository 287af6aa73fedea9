// Typical sampling's cut.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "sampling/sampling.cuh"

namespace mtp {

// A block calls this, and all threads get the result. It raises the softmax's cut until what is
// left has a probability of at least min(threshold, alpha / e^entropy), but not past the top.
__device__ inline float typical_cut(const CutSearch& search, const Softmax& softmax, float alpha,
                                    float threshold) {
  using Reduce = cub::BlockReduce<float, CutSearch::kThreads>;
  __shared__ Reduce::TempStorage storage[3];
  __shared__ float top, cut;
  float own_top = -INFINITY;
  search.for_each_span(softmax.cut,
                       [&](const Span& span) { own_top = fmaxf(own_top, span.lane_top()); });
  own_top = Reduce(storage[0]).Reduce(own_top, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) top = own_top;
  __syncthreads();

  // In bits, the entropy is log2(mass) less the mean exponent.
  float mass = 0.0f, exponents = 0.0f;
  search.for_each_span(softmax.cut, [&](const Span& span) {
#pragma unroll
    for (float logit : span.value) {
      const float weight = softmax.weight(logit, top);
      mass += weight;
      if (weight > 0.0f) exponents += weight * ((logit - top) * softmax.scale);
    }
  });
  mass = Reduce(storage[1]).Sum(mass);
  exponents = Reduce(storage[2]).Sum(exponents);
  const float least = fminf(log2f(threshold * mass), log2f(alpha) + exponents / mass);
  if (threadIdx.x == 0) cut = fmaxf(softmax.cut, fminf(top + least / softmax.scale, top));
  __syncthreads();
  return cut;
}

}  // namespace mtp
