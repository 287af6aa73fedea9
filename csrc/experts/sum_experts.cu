// The weighted sum of each token's experts. A thread has one run of a token's values.
#include "common/launch.cuh"
#include "experts/pairs.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 128;

template <typename T, int kRun>
__global__ void __launch_bounds__(kThreads)
    sum_experts_kernel(const Choices choices, const Matrix results, const int32_t* places,
                       const T* shared, const Matrix weights, T* output) {
  using Run = Pack<T, kRun>;
  wait_for_previous_launch();
  release_next_launch();
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kRun;
  const int64_t token = at / results.columns, column = at % results.columns;
  if (token >= choices.tokens) return;
  const float* shares = pointer<float>(weights.data) + token * weights.row_stride;
  float sums[kRun] = {};
  // A row that does not count was never written. It is loaded anyway, so that no load waits.
  const auto add = [&](const T* row, float share, bool counts) {
    const Run run = *reinterpret_cast<const Run*>(row);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] += counts ? share * static_cast<float>(run.get(i)) : 0;
  };
#pragma unroll 4
  for (int choice = 0; choice < choices.top_k; ++choice) {
    const int64_t pair = token * choices.top_k + choice, row = places ? places[pair] : pair;
    add(pointer<T>(results.data) + row * results.columns + column,
        shares[choice * weights.column_stride],
        within(pointer<int32_t>(choices.ids)[pair], choices.experts));
  }
  if (choices.has_shared) {
    const bool is_gated = weights.columns > choices.top_k;
    add(shared + at, is_gated ? shares[choices.top_k * weights.column_stride] : 1.0f, true);
  }
  Run result;
#pragma unroll
  for (int i = 0; i < kRun; ++i) result.set(i, static_cast<T>(sums[i]));
  *reinterpret_cast<Run*>(output + at) = result;
}

}  // namespace

void sum_experts(const CudaStream& stream, DType dtype, const Choices& choices,
                 const Matrix& results, Address places, Address shared, const Matrix& weights,
                 Address output) {
  dispatch_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    const int run = results.columns % kVectorSize<T> ? 1 : kVectorSize<T>;
    const dim3 grid(ceil_div<int64_t>(choices.tokens * results.columns / run, kThreads));
    launch(stream, {grid, kThreads},
           run == 1 ? sum_experts_kernel<T, 1> : sum_experts_kernel<T, kVectorSize<T>>, choices,
           results, pointer<const int32_t>(places), pointer<const T>(shared), weights,
           pointer<T>(output));
  });
}

}  // namespace mtp
