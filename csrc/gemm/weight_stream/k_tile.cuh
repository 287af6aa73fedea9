// A K-tile in shared memory, in the layout that the copy engine writes and wgmma reads.
#pragma once

#include "common/mma.cuh"
#include "gemm/weight_stream/tile.cuh"

namespace mtp {

constexpr int kVectorsPerRow = kKTileBytes / kVectorBytes;
constexpr int kProductBytes = 32;  // of K in one wgmma

// Rows are swizzled, so that one vector from each of eight rows covers all banks.
__device__ inline int k_tile_offset(int row, int vector) {
  return row * kKTileBytes + (vector ^ row % kVectorsPerRow) * kVectorBytes;
}

// Loads this warp's rows of a tile, for one of the K-tile's products.
__device__ inline void load_weight_fragments(uint32_t (&fragments)[4], uint32_t tile, int product) {
  const int lane = threadIdx.x % kWarpSize;
  const int row = threadIdx.x / kWarpSize * kWarpRows + lane % kWarpRows;
  load_fragments(fragments, tile + k_tile_offset(row, 2 * product + lane / kWarpRows));
}

// A signed nibble n becomes the int8 16 n + 8, which makes the levels symmetric about zero.
__device__ inline void unpack_nibbles(uint32_t (&high)[4], uint32_t (&low)[4]) {
  constexpr uint32_t kHighNibbles = 0xf0f0f0f0, kHalfSteps = 0x08080808;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    low[i] = (high[i] << 4 & kHighNibbles) | kHalfSteps;
    high[i] = (high[i] & kHighNibbles) | kHalfSteps;
  }
}

}  // namespace mtp
