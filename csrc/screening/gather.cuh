// Copies a block's surviving rows, and the tokens that they are for, into a pipeline of K-tiles.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "gemm/weight_stream/k_tile.cuh"
#include "screening/survivors.cuh"

namespace mtp::screen {

constexpr int kGatherStages = 4;
constexpr int kGatherThreads = 256;
constexpr int kTallestGather = 2 * kGroupRows;

// Equal tiles cover a block's list. The lower they are, the more of K a stage holds.
struct GatherPlan {
  int count;
  int stage_bytes;
  int tile_rows;
  int k_tile_bytes;
  int k_tiles;
  int k_tiles_per_stage;

  __device__ GatherPlan(int count, int stage_bytes, int token_tile, int row_bytes)
      : count(count), stage_bytes(stage_bytes) {
    const int room =
        min((stage_bytes / kKTileBytes - token_tile) / kWarpRows * kWarpRows, kTallestGather);
    const int waves = count <= room ? 1 : ceil_div(count, room);
    tile_rows = ceil_div(waves == 1 ? count : ceil_div(count, waves), kWarpRows) * kWarpRows;
    k_tile_bytes = (tile_rows + token_tile) * kKTileBytes;
    k_tiles = ceil_div(row_bytes, kKTileBytes);
    k_tiles_per_stage = stage_bytes / k_tile_bytes;
  }
};

// Eight threads copy a row. A stage's copies wait on a single thread's arithmetic, so all that can
// be is worked out once for a tile.
template <typename T, int kTokens>
class Gather {
 public:
  __device__ Gather(const GatherPlan& plan, const Product& product, const Survivors& survivors,
                    uint32_t pipeline, int thread)
      : plan_(plan),
        weight_(product.weight),
        survivors_(survivors),
        pipeline_(pipeline),
        own_row_(thread / kVectorsPerRow),
        vector_(thread % kVectorsPerRow) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = own_token(i);
      const bool needed = token < product.activations.rows && survivors.any_of(token);
      tokens_[i] = needed ? source(product.activations, token) : 0;
    }
    find_rows();
  }

  // Commits even when there is nothing left, so that waiting can count groups.
  __device__ void start_stage() {
    if (first_row_ < plan_.count) {
      const int end = min(k_tile_ + plan_.k_tiles_per_stage, plan_.k_tiles);
      uint32_t target = pipeline_ + stage_ * plan_.stage_bytes;
      for (; k_tile_ < end;
           k_tile_ += kKTilesAtOnce, target += kKTilesAtOnce * plan_.k_tile_bytes) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) copy(rows_[i], target, own_row_ + i * kRowsAtOnce, end);
#pragma unroll
        for (int i = 0; i < kOwnTokens; ++i)
          copy(tokens_[i], target, plan_.tile_rows + own_token(i), end);
      }
      stage_ = (stage_ + 1) % kGatherStages;
      k_tile_ = end;
      if (end == plan_.k_tiles) {
        k_tile_ = 0;
        first_row_ += plan_.tile_rows;
        if (first_row_ < plan_.count) find_rows();
      }
    }
    __pipeline_commit();
  }

 private:
  static constexpr int kRowsAtOnce = kGatherThreads / kVectorsPerRow;
  static constexpr int kOwnRows = kTallestGather / kRowsAtOnce;
  static constexpr int kOwnTokens = ceil_div(kTokens, kRowsAtOnce);
  static constexpr int kKTilesAtOnce = 4;

  // Tokens are dealt from the other end, whose threads are idle when there are few rows.
  __device__ int own_token(int i) const { return (i + 1) * kRowsAtOnce - 1 - own_row_; }

  __device__ Address source(const Matrix& matrix, int row) const {
    return matrix.data + row * matrix.row_stride * sizeof(T) + vector_ * kVectorBytes;
  }

  __device__ void find_rows() {
    const int rows = min(plan_.tile_rows, plan_.count - first_row_);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int index = own_row_ + i * kRowsAtOnce;
      rows_[i] = index < rows ? source(weight_, survivors_.row(first_row_ + index)) : 0;
    }
  }

  // Copies the next few K-tiles of a row, with zeros past its end.
  __device__ void copy(Address row, uint32_t first_k_tile, int k_tile_row, int end) const {
    if (!row) return;
    const int bytes_left = static_cast<int>(weight_.columns * sizeof(T)) - vector_ * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kKTilesAtOnce; ++i) {
      const int offset = (k_tile_ + i) * kKTileBytes;
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %3, %4;"
          "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(
              first_k_tile + i * plan_.k_tile_bytes + k_tile_offset(k_tile_row, vector_)),
          "l"(row + k_tile_ * kKTileBytes + i * kKTileBytes),
          "r"(offset < bytes_left ? kVectorBytes : 0), "r"(k_tile_ + i), "r"(end)
          : "memory");
    }
  }

  const GatherPlan& plan_;
  const Matrix& weight_;
  const Survivors& survivors_;
  const uint32_t pipeline_;
  const int own_row_;
  const int vector_;
  Address rows_[kOwnRows];  // zero where there is none
  Address tokens_[kOwnTokens];
  int first_row_ = 0;
  int k_tile_ = 0;
  uint32_t stage_ = 0;
};

}  // namespace mtp::screen
