// Starts the main loop in the shape that a plan asks for, with the caller's epilogue.
#pragma once

#include <algorithm>
#include <climits>

#include "gemm/weight_stream/hopper_loop.cuh"
#include "gemm/weight_stream/tensor_map.h"

namespace mtp {

// All products have the same activations.
using Products = std::vector<Product>;

inline Tiling make_tiling(const Products& products, const StreamPlan& plan) {
  const Matrix& activations = products[0].activations;
  Tiling tiling{0, static_cast<int>(activations.columns), static_cast<int>(activations.rows),
                plan.tile_rows, ceil_div(plan.tile_rows, kGroupRows)};
  std::fill_n(tiling.weight_starts, kMaxWeights, INT_MAX);
  for (size_t i = 0; i < products.size(); ++i) {
    tiling.weight_starts[i] = ceil_div(tiling.rows, plan.tile_rows) * plan.tile_rows;
    tiling.rows = tiling.weight_starts[i] + products[i].weight.rows;
  }
  return tiling;
}

// A wide pipeline has no room to pad a tile to whole groups. Its last group then reads on into the
// activations, for rows whose sums are never used.
template <typename T, int kTokens>
int weight_bytes_of(const StreamPlan& plan) {
  constexpr bool kWide = sizeof(T) == 2 && kTokens == kWideTokens;
  constexpr int kMultiple = kWide ? hopper::kSwizzleAlignment : kGroupRows * kKTileBytes;
  return ceil_div(plan.tile_rows * kKTileBytes, kMultiple) * kMultiple;
}

template <typename T, int kTokens, typename Epilogue, int kPair = hopper::kPairSize<T, kTokens>>
void launch_main_loop(const CudaStream& stream, const Products& products, const StreamPlan& plan,
                      const typename Epilogue::Params& params) {
  const Tiling tiling = make_tiling(products, plan);
  const int weight_bytes = weight_bytes_of<T, kTokens>(plan);
  const hopper::Pipeline pipeline{plan.stages, plan.k_tiles_per_stage, plan.early_stages,
                                  weight_bytes, weight_bytes + kTokens * kKTileBytes};
  require(tiling.groups <= hopper::kMaxGroups<kTokens, Epilogue>, "the plan's tile is too tall");
  require(Epilogue::shared_bytes(tiling) <= pipeline.data_bytes(),
          "the plan's pipeline is too small");
  require(plan.row_blocks % kPair == 0, "the plan's blocks do not pair up");
  select_device(stream.device);
  hopper::WeightMaps weights{};
  for (size_t i = 0; i < products.size(); ++i)
    weights.maps[i] = k_tile_map(products[i].weight, sizeof(T), plan.tile_rows);
  launch(stream,
         {dim3(plan.splits, plan.row_blocks), tiling.groups * kGroupThreads + kWarpSize,
          pipeline.shared_bytes(), dim3(plan.splits, kPair)},
         hopper::weight_stream_kernel<T, kTokens, kPair, Epilogue>, weights,
         k_tile_map(products[0].activations, sizeof(T), tiling.tokens), tiling, pipeline, params);
}

template <typename T, template <typename, int> class Epilogue, typename Params>
void launch_weight_stream(const CudaStream& stream, const Products& products,
                          const StreamPlan& plan, const Params& params) {
  require(products[0].activations.rows <= plan.token_tile, "the plan's token tile is too small");
  require(!plan.paired || plan.token_tile == kWideTokens, "only the widest token tile has pairs");
  switch (plan.token_tile) {
    case 16:
      return launch_main_loop<T, 16, Epilogue<T, 16>>(stream, products, plan, params);
    case 32:
      return launch_main_loop<T, 32, Epilogue<T, 32>>(stream, products, plan, params);
    case 64:
      return launch_main_loop<T, 64, Epilogue<T, 64>>(stream, products, plan, params);
    case 128:
      if (plan.paired)
        return launch_main_loop<T, 128, Epilogue<T, 128>, 2>(stream, products, plan, params);
      return launch_main_loop<T, 128, Epilogue<T, 128>>(stream, products, plan, params);
  }
  require(false, "no kernel is compiled for the plan's token tile");
}

}  // namespace mtp
