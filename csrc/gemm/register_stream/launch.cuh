// Starts a loop of the register stream in the shape that a plan asks for.
#pragma once

#include <algorithm>
#include <climits>

#include "gemm/register_stream/block.cuh"

namespace mtp::registers {

template <typename T>
Outputs<T> make_outputs(const StreamedProducts& products) {
  Outputs<T> outputs{};
  std::fill_n(outputs.first_tiles, kMaxWeights, INT_MAX);
  for (size_t i = 0; i < products.weights.size(); ++i) {
    const StreamedWeight& weight = products.weights[i];
    outputs.of_weight[i] = {Bias<T>(weight.bias, false), weight.output,
                            i == 0 ? products.residual : 0, weight.rows, kTileRows};
    outputs.first_tiles[i] = outputs.tiles;
    outputs.tiles += ceil_div(weight.rows, kTileRows);
  }
  outputs.tokens = products.activations.rows;
  outputs.scratch = pointer<float>(products.scratch);
  return outputs;
}

template <typename Loop, typename Weights>
__global__ void __launch_bounds__(Loop::kMaxThreads, 1)
    register_stream_kernel(const __grid_constant__ Params<Weights> params,
                           const __grid_constant__ typename Loop::Extra extra) {
  extern __shared__ __align__(kKTileBytes) uint8_t memory[];
  Loop::run(params, extra, memory);
}

template <typename Loop, int kTokens, typename Weights>
bool launch_if_planned(const CudaStream& stream, Params<Weights> p) {
  const RegisterPlan& plan = p.plan;
  if (plan.token_tile != kTokens) return false;
  require(plan.teams <= Loop::kMaxTeams && plan.team_steps <= Loop::kMaxTeamSteps &&
              plan.stages >= 2 && plan.stages <= Loop::kMaxStages &&
              plan.early_stages <= plan.stages,
          "the plan has too many teams or steps, or too few or too many stages");
  p.block_tiles = plan.team_warps * Loop::kWarpTiles;
  p.stage_bytes = Loop::stage_bytes(p);
  const int sums_bytes = plan.teams * kTokens * sums_pitch(p.block_tiles) * sizeof(float);
  const dim3 grid(ceil_div(p.outputs.tiles, p.block_tiles), plan.splits,
                  ceil_div(p.outputs.tokens, kTokens));
  const int threads = plan.teams * plan.team_warps * kWarpSize + Loop::kLoadingThreads;
  select_device(stream.device);
  launch(stream, {grid, threads, std::max(Loop::pipeline_bytes(p), sums_bytes)},
         register_stream_kernel<Loop, Weights>, p, typename Loop::Extra(p));
  return true;
}

// The loop is compiled for each of kTokenTiles.
template <template <typename, int> class Loop, typename Weights, int... kTokenTiles>
void launch_stream(const CudaStream& stream, const StreamedProducts& products,
                   const RegisterPlan& plan, const typename Weights::Layout& layout) {
  using T = typename Weights::Element;
  require(!products.weights.empty() && products.weights.size() <= kMaxWeights,
          "the register stream takes one to four weights");
  Params<Weights> params{products.activations, {}, layout, make_outputs<T>(products), plan};
  std::copy(products.weights.begin(), products.weights.end(), params.weights);
  params.steps = ceil_div<int>(products.activations.columns, kStepColumns);
  params.stage_steps = plan.teams * plan.team_steps;
  params.stride = plan.splits * params.stage_steps;
  require((launch_if_planned<Loop<Weights, kTokenTiles>, kTokenTiles>(stream, params) || ...),
          "no kernel is compiled for the plan's token tile");
  if (plan.splits == 1) return;
  const Outputs<T>& outputs = params.outputs;
  const dim3 grid(ceil_div(outputs.rows(), kSummingThreads * kQuad), outputs.tokens);
  leave_room_for_a_pipeline(stream.device, sum_splits_kernel<T>);
  launch(stream, {grid, kSummingThreads}, sum_splits_kernel<T>, outputs, plan.splits);
}

}  // namespace mtp::registers
