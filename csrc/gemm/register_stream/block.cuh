// What a block of either loop has of the product, and how it gathers its teams' sums.
#pragma once

#include "gemm/register_stream/outputs.cuh"

namespace mtp::registers {

template <typename Weights>
struct Params {
  Matrix activations;
  StreamedWeight weights[kMaxWeights];
  typename Weights::Layout layout;
  Outputs<typename Weights::Element> outputs;
  RegisterPlan plan;
  int block_tiles;
  int steps;
  int stage_steps;  // of all a block's teams
  int stride;       // in steps, from a block's stage to its next
  int stage_bytes;
};

// The padding spreads a warp's stores over all banks.
__host__ __device__ inline int sums_pitch(int block_tiles) {
  return block_tiles * kTileRows + kQuad;
}

// The grid is (row blocks, splits, token tiles). When the loop has ended, its shared memory takes
// the sums, as [team][token][row].
template <typename Weights, int kTokens>
class Block {
  using T = typename Weights::Element;

 public:
  __device__ Block(const Params<Weights>& p, uint8_t* shared)
      // The shuffle tells the compiler that a warp's lanes agree on what follows from this.
      : warp(__shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0)),
        team(warp / p.plan.team_warps),
        place(warp % p.plan.team_warps),
        tokens(min(kTokens, p.outputs.tokens - first_token())),
        p_(p),
        sums_(reinterpret_cast<float*>(shared)) {}

  __device__ static int first_token() { return blockIdx.z * kTokens; }
  __device__ int first_step() const { return blockIdx.y * p_.stage_steps; }

  struct Tile {
    const StreamedWeight& weight;
    int index;
  };

  // A tile past the end is the last one again, and its sums are not stored.
  __device__ Tile tile(int in_block) const {
    const int tall = min(first_tile() + in_block, p_.outputs.tiles - 1);
    const int weight = p_.outputs.weight_of(tall);
    return {p_.weights[weight], tall - p_.outputs.first_tiles[weight]};
  }

  __device__ OutputQuad<T> first_quad() const { return quad(threadIdx.x); }

  template <int kWarpTiles>
  __device__ void share(TileSums<kTokens> (&sums)[kWarpTiles]) const {
    using Sums = TileSums<kTokens>;
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      float* to = sums_at(team, Sums::token(slot), place * kWarpTiles * kTileRows + lane_row());
#pragma unroll
      for (int row = 0; row < kWarpTiles * kLaneRows; ++row)
        to[row * kRowsApart] = sums[row / kLaneRows].at(row % kLaneRows, slot);
    }
  }

  __device__ void store(OutputQuad<T> current) const {
    const int team_pitch = kTokens * sums_pitch(p_.block_tiles) / kQuad;
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < tokens * quads_per_token(); index += blockDim.x) {
      const OutputQuad<T> next = quad(index + blockDim.x);
      const int token = index / quads_per_token(), row = index % quads_per_token() * kQuad;
      const Quad sums = sum_parts(reinterpret_cast<const Quad*>(sums_at(0, token, row)),
                                  p_.plan.teams, team_pitch);
      current.store(p_.outputs, sums);
      current = next;
      const int tall_row = first_tile() * kTileRows + row;
      if (gridDim.y > 1 && tall_row < p_.outputs.rows())
        *p_.outputs.partial(blockIdx.y, first_token() + token, tall_row) = sums;
    }
  }

  const unsigned warp;
  const int team, place, tokens;

 private:
  __device__ int first_tile() const { return blockIdx.x * p_.block_tiles; }
  __device__ float* sums_at(int of_team, int token, int row) const {
    return sums_ + (of_team * kTokens + token) * sums_pitch(p_.block_tiles) + row;
  }

  // The block's quads are numbered token by token.
  __device__ unsigned quads_per_token() const { return p_.block_tiles * kTileRows / kQuad; }
  __device__ OutputQuad<T> quad(unsigned index) const {
    const int token = index / quads_per_token(), row = index % quads_per_token() * kQuad;
    return {p_.outputs, first_token() + token, first_tile() * kTileRows + row,
            token < tokens && gridDim.y == 1};
  }

  const Params<Weights>& p_;
  float* const sums_;
};

}  // namespace mtp::registers
