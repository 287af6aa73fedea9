// How both Gated DeltaNet ops address their tensors and hold a state.
#pragma once

#include "common/ids.cuh"
#include "common/warp.cuh"
#include "recurrent/recurrent.h"

namespace mtp {

// A warp holds a square tile of a head's state, with a value column in each lane.
constexpr int kTileSide = kWarpSize;
constexpr int kTilesAcross = kDeltaHead / kTileSide;
constexpr int kHistory = kDeltaTaps - 1;

// A lane's share of a head's channels.
template <typename T>
using Channels = Pack<T, kQuad>;
static_assert(kWarpSize * kQuad == kDeltaHead);

template <typename T>
__device__ T* row_of(const Stack& stack, int64_t index, int64_t row) {
  return pointer<T>(stack.data) + index * stack.stride + row * stack.row_stride;
}

template <typename T>
__device__ Channels<T>& lane_channels(T* row, int head) {
  return reinterpret_cast<Channels<T>*>(row)[head * kWarpSize + lane()];
}

// Returns the top of this lane's column in a tile. Its rows are kDeltaHead apart.
__device__ inline float* tile_column(const Stack& state, int64_t slot, int head, int row_tile,
                                     int column_tile) {
  return row_of<float>(state, slot, head) + (row_tile * kDeltaHead + column_tile) * kTileSide +
         lane();
}

}  // namespace mtp
