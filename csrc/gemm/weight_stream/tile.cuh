// The weight stream multiplies a few tokens by a large weight that it reads once. The weight is the
// tensor cores' tall operand and the tokens their narrow one. This file has what the main loop
// (hopper_loop.cuh) and the epilogues agree on.
//
// A weight's elements are 16-bit floats, or the integer codes of a screen, whose sums are exact.
//
// An epilogue is a class template over the element type and the token tile, with
//   Params                             what the host passes to it
//   Epilogue(params, tiling, shared)   `shared` is the pipeline's memory, free after the last tile
//   consume(sums, wave)                called by the multiplying threads after each tile
//   finish()                           called by all threads, once
//
// Without a split, every row is summed in the same order whichever block or tile it
// falls in, so equal rows give equal logits.
#pragma once

#include "common/async_copy.cuh"
#include "gemm/destination.cuh"

namespace mtp {

constexpr int kKTileBytes = 128;  // in each row of a K-tile, which is one swizzle span
constexpr int kWarpRows = 16;
constexpr int kGroupRows = 64;
constexpr int kGroupThreads = 128;

// With this token tile, the activations take as much of L2 and of the pipeline as a 16-bit weight.
constexpr int kWideTokens = 128;

// Several weights are tiled as one tall one, in which each starts on a new tile. A block then has
// only one tile.
struct Tiling {
  int rows;
  int k;
  int tokens;
  int tile_rows;
  int groups;  // groups of four warps that multiply, 64 rows each
  int weight_starts[kMaxWeights];

  // The grid is (splits, row blocks); a block's n-th tile is in wave n.
  __device__ int waves(unsigned block = blockIdx.y) const {
    return ceil_div<int>(ceil_div(rows, tile_rows) - block, gridDim.y);
  }
  __device__ int first_row(int wave) const { return (wave * gridDim.y + blockIdx.y) * tile_rows; }
  __device__ int rows_in(int wave) const { return min(tile_rows, rows - first_row(wave)); }
  __device__ int weight() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxWeights; ++i) index += first_row(0) >= weight_starts[i];
    return index;
  }
  // Indexing by weight() would move the array to local memory.
  __device__ int first_row_in_weight(int wave) const {
    int start = 0;
#pragma unroll
    for (int i = 1; i < kMaxWeights; ++i) {
      if (first_row(0) >= weight_starts[i]) start = weight_starts[i];
    }
    return first_row(wave) - start;
  }
  __device__ int multiplying_threads() const { return groups * kGroupThreads; }
};

// A thread's share of a tile, in wgmma's register layout: two rows (halves) by a quarter of the
// tokens (slots). Rows and tokens past the tile's hold garbage.
template <int kTokens, typename Sum = float>
struct TileSums {
  static constexpr int kHalves = 2;
  static constexpr int kSlots = kTokens / 4;
  static constexpr int kLanesPerRow = 4;

  Sum value[kHalves * kSlots];

  __device__ static int row(int half) {
    return threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / kLanesPerRow + 8 * half;
  }
  __device__ static int token(int slot) {
    return slot / 2 * 8 + threadIdx.x % kLanesPerRow * 2 + slot % 2;
  }
  __device__ Sum& at(int half, int slot) { return value[slot / 2 * 4 + half * 2 + slot % 2]; }
};

// Two 4-bit codes. The upper half of the token tile has the int8 activations for the high nibbles,
// and the lower half those for the low ones.
enum class Nibbles : uint8_t {};

template <typename T>
constexpr bool kIsPacked = cuda::std::is_same_v<T, Nibbles>;

template <typename T, int kTokens>
using SumsOf = TileSums<kIsPacked<T> ? kTokens / 2 : kTokens,
                        cuda::std::conditional_t<sizeof(T) == 1, int32_t, float>>;

// This barrier leaves out the loading warp.
__device__ inline void sync_multiplying_threads(const Tiling& tiling) {
  asm volatile("bar.sync 1, %0;" ::"r"(tiling.multiplying_threads()) : "memory");
}

}  // namespace mtp
