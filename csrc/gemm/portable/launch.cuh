// Starts the portable loop in the shape that a plan asks for, with the caller's reader of weights.
#pragma once

#include <algorithm>
#include <climits>

#include "gemm/portable/main_loop.cuh"

namespace mtp::portable {

template <typename T>
Outputs<T> make_outputs(const PortableProducts& products) {
  Outputs<T> outputs{};
  std::fill_n(outputs.first_tiles, kMaxWeights, INT_MAX);
  for (size_t i = 0; i < products.weights.size(); ++i) {
    const PortableWeight& weight = products.weights[i];
    outputs.of_weight[i] = {Bias<T>(weight.bias, false), weight.output,
                            i == 0 ? products.residual : 0, weight.rows, kTileRows};
    outputs.first_tiles[i] = outputs.tiles;
    outputs.tiles += ceil_div(weight.rows, kTileRows);
  }
  outputs.tokens = products.activations.rows;
  outputs.scratch = pointer<float>(products.scratch);
  return outputs;
}

template <typename Weights, int kTokens, int kWarpTiles>
bool launch_if_planned(const CudaStream& stream, const PortablePlan& plan,
                       const Params<Weights>& params) {
  if (plan.token_tile != kTokens || plan.warp_tiles != kWarpTiles) return false;
  const dim3 grid(ceil_div(params.outputs.tiles, params.pipeline.block_tiles), plan.splits,
                  ceil_div(params.outputs.tokens, kTokens));
  launch(stream,
         {grid, dim3(kWarpSize, plan.team_warps, plan.teams), params.pipeline.shared_bytes()},
         portable_stream_kernel<Weights, kTokens, kWarpTiles>, params);
  return true;
}

template <typename Weights>
void launch_stream(const CudaStream& stream, const PortableProducts& products,
                   const PortablePlan& plan, const typename Weights::Layout& layout) {
  using T = typename Weights::Element;
  require(!products.weights.empty() && products.weights.size() <= kMaxWeights,
          "the portable loop takes one to four weights");
  require(plan.teams <= kMaxTeams && plan.stages >= 2 && plan.stages <= kMaxStages &&
              plan.early_stages < plan.stages,
          "the plan has too many teams, or too few or too many stages");
  Params<Weights> params{products.activations, {}, layout, make_outputs<T>(products)};
  std::copy(products.weights.begin(), products.weights.end(), params.weights);
  const Outputs<T>& outputs = params.outputs;
  const int block_tiles = plan.team_warps * plan.warp_tiles;
  const int token_rows =
      plan.token_tile == kMmaTokens ? std::min(outputs.tokens, kMmaTokens) : plan.token_tile;
  const int weight_bytes = block_tiles * layout.step_bytes;
  params.pipeline = {plan.team_warps,
                     plan.teams,
                     plan.stages,
                     plan.early_stages,
                     block_tiles,
                     token_rows,
                     weight_bytes, weight_bytes + token_rows * kRowPitch, plan.splits * plan.teams};
  require(launch_if_planned<Weights, 8, 1>(stream, plan, params) ||
              launch_if_planned<Weights, 8, 2>(stream, plan, params) ||
              launch_if_planned<Weights, 16, 1>(stream, plan, params) ||
              launch_if_planned<Weights, 16, 2>(stream, plan, params) ||
              launch_if_planned<Weights, 32, 2>(stream, plan, params) ||
              launch_if_planned<Weights, 64, 2>(stream, plan, params) ||
              launch_if_planned<Weights, 128, 2>(stream, plan, params),
          "no kernel is compiled for the plan's tile");
  if (plan.splits == 1) return;
  const dim3 grid(ceil_div(outputs.rows(), kSummingThreads * kQuad), outputs.tokens);
  leave_room_for_a_pipeline(stream.device, sum_splits_kernel<T>);
  launch(stream, {grid, kSummingThreads}, sum_splits_kernel<T>, outputs, plan.splits);
}

}  // namespace mtp::portable
