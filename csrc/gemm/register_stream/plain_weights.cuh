// Reads 16-bit weights, as torch stores them, for the register stream.
#pragma once

#include "gemm/register_stream/row_cursor.cuh"

namespace mtp::registers {

template <typename T>
struct PlainWeights {
  using Element = T;

  struct Layout {
    int columns;
    static constexpr int step_bytes = kStepKTiles * kTileRows * kKTileBytes;
  };

  class Cursor {
   public:
    __device__ Cursor(const Layout& layout, const StreamedWeight& weight, int tile, int step,
                      uint32_t destination)
        : rows_(weight.data + tile * kTileRows * weight.pitch_bytes, weight.pitch_bytes,
                weight.rows - tile * kTileRows, layout.columns, step, destination) {}

    __device__ void copy_next(const Layout&, int steps, uint32_t offset) {
      rows_.copy_next(steps, offset);
    }

   private:
    RowCursor<kTileRows> rows_;
  };

  class Reader {
   public:
    __device__ Reader(const Layout&, uint32_t step) : step_(step) {}

    __device__ Fragments load(uint32_t offset) const {
      Fragments weights;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint32_t k_tile = step_ + offset + slice / kKTileSlices * kTileRows * kKTileBytes;
        const int vector = slice % kKTileSlices * 2 + lane() / kTileRows;
        load_fragments(weights.slices[slice], k_tile + k_tile_offset(lane() % kTileRows, vector));
      }
      return weights;
    }

   private:
    uint32_t step_;
  };
};

}  // namespace mtp::registers
