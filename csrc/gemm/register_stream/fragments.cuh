// The register stream is a weight stream whose weights pass through registers, where they can be
// dequantised. This file has what its two loops and its readers of weights agree on.
//
// A tile is 16 rows of a weight, and a step is 128 columns of K. A warp has its own tiles. A team
// of warps shares its activations, and the teams of all splits take the steps in turn.
//
// A reader of weights has
//   Element                   the 16-bit type that it gives
//   Layout                    what the host passes, with the step_bytes of one tile
//   Cursor                    whose copy_next(...) starts to copy a step for the portable loop
//   Reader(layout, address)   whose load(offset) gives a lane's Fragments from shared memory
#pragma once

#include "common/mma.cuh"
#include "common/warp.cuh"
#include "gemm/register_stream/register_stream.h"
#include "gemm/weight_stream/k_tile.cuh"

namespace mtp::registers {

constexpr int kTileRows = 16;
constexpr int kStepColumns = 128;
constexpr int kStepKTiles = kStepColumns * sizeof(__half) / kKTileBytes;
constexpr int kSlices = kStepColumns / 16;  // An instruction multiplies 16 columns.
constexpr int kKTileSlices = kSlices / kStepKTiles;
constexpr int kMmaTokens = 8;
constexpr int kLanesPerRow = 4;
constexpr int kLaneRows = 2;
constexpr int kRowsApart = kTileRows / kLaneRows;

// In a slice, a lane has two pairs of columns that are 8 apart, of two rows that are 8 apart too.
struct Fragments {
  uint32_t slices[kSlices][4];

  __device__ uint32_t& at(int slice, int row, int pair) {
    return slices[slice][pair * kLaneRows + row];
  }
};

__device__ inline int lane_row() { return lane() / kLanesPerRow; }

// The compiler would compute such a value again in every step, rather than give it a register.
// The loop has no time for that, and a shuffle hides where the value came from.
__device__ inline uint32_t in_register(uint32_t value) {
  return __shfl_sync(kFullWarp, value, lane());
}

// Multiplies by mma.sync. A step's activations are two K-tiles of kTokens rows.
template <typename T, int kTokens, int kWarpTiles>
class WarpProducts {
 public:
  static constexpr int kGroups = kTokens / kMmaTokens;

  __device__ explicit WarpProducts(uint32_t activations) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = i * kLoadVectors + lane() / kMmaTokens;
      rows_[i] = in_register(activations + k_tile_offset(lane() % kMmaTokens, vector));
    }
  }

  // The sums of tokens past the last are garbage, which reaches no other token.
  __device__ void add(const Fragments (&weights)[kWarpTiles], uint32_t offset) {
#pragma unroll
    for (int first = 0; first < kSlices; first += 2) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int row = first / kKTileSlices * kTokens + group * kMmaTokens;
        uint32_t x[4];
        load_fragments(x, rows_[first / 2 % kLoads] + offset + row * kKTileBytes);
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i) {
          const int slice = i / kWarpTiles, tile = i % kWarpTiles;
          mma_16x8x16<T>(sums[tile].value + group * 4, weights[tile].slices[first + slice],
                         x[2 * slice], x[2 * slice + 1]);
        }
      }
    }
  }

  TileSums<kTokens> sums[kWarpTiles] = {};

 private:
  // One load brings two slices.
  static constexpr int kLoadVectors = 4, kLoads = kVectorsPerRow / kLoadVectors;

  uint32_t rows_[kLoads];
};

}  // namespace mtp::registers
