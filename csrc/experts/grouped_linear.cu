// Projections through the chosen experts' weights, as torch stores them.
#include "common/warp.cuh"
#include "experts/grouped_stream.cuh"
#include "gemm/register_stream/plain_weights.cuh"

namespace mtp {
namespace {

struct ScalarParams {
  Matrix activations;
  Choices choices;
  ExpertWeights weights[2];
  bool is_gated;
  Activation activation;
  int rows;
  Address output;
};

// There is a block for each row of the result (x), whose warps take its values in turn.
template <typename T>
__global__ void __launch_bounds__(kItemThreads) scalar_grouped_kernel(const ScalarParams p) {
  wait_for_previous_launch();
  const int result_row = blockIdx.x;
  const bool is_routed = result_row < pair_count(p.choices);
  const int expert = is_routed ? pointer<int32_t>(p.choices.ids)[result_row] : -1;
  if (is_routed && !within(expert, p.choices.experts)) return;
  const int input_row = p.is_gated ? token_of(p.choices, result_row) : result_row;
  const T* input = pointer<T>(p.activations.data) + input_row * p.activations.row_stride;
  const int step = gridDim.y * kItemWarps;
  for (int row = blockIdx.y * kItemWarps + threadIdx.x / kWarpSize; row < p.rows; row += step) {
    const auto product = [&](const ExpertWeights& weights) {
      const StreamedWeight weight = weight_of(weights, expert, p.rows);
      const T* values = pointer<T>(weight.data + row * weight.pitch_bytes);
      float sum = 0.0f;
      for (int64_t k = lane(); k < p.activations.columns; k += kWarpSize)
        sum += static_cast<float>(values[k]) * static_cast<float>(input[k]);
      return warp_sum(sum);
    };
    const float first = product(p.weights[0]);
    const T result =
        p.is_gated ? gated<T>(p.activation, first, product(p.weights[1])) : static_cast<T>(first);
    if (lane() == 0) pointer<T>(p.output)[int64_t{result_row} * p.rows + row] = result;
  }
}

}  // namespace

void grouped_linear(const CudaStream& stream, const GroupedProducts& products,
                    const GroupedPlan& plan) {
  dispatch_16_bits(products.dtype, [&](auto element) {
    registers::launch_grouped<registers::PlainWeights<decltype(element)>>(
        stream, products, plan, {static_cast<int>(products.activations.columns)});
  });
}

void scalar_grouped_linear(const CudaStream& stream, const GroupedProducts& products) {
  constexpr int kMaxRowBlocks = 64;
  const Choices& choices = products.choices;
  const ScalarParams params{products.activations,
                            choices,
                            {products.weights.front(), products.weights.back()},
                            products.weights.size() > 1,
                            products.activation,
                            products.rows,
                            products.output};
  const dim3 grid(pair_count(choices) + choices.has_shared * choices.tokens,
                  std::min(ceil_div(products.rows, kItemWarps), kMaxRowBlocks));
  dispatch_dtype(products.dtype, [&](auto element) {
    launch(stream, {grid, kItemThreads}, scalar_grouped_kernel<decltype(element)>, params);
  });
}

}  // namespace mtp
