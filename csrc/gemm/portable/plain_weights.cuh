// Reads 16-bit weights, as torch stores them, for the portable loop.
#pragma once

#include "gemm/portable/fragments.cuh"

namespace mtp::portable {

template <typename T>
struct PlainWeights {
  using Element = T;

  struct Layout {
    int columns;
    static constexpr int step_bytes = kTileRows * kRowPitch;
  };

  class Cursor {
   public:
    __device__ Cursor(const Layout& layout, const PortableWeight& weight, int tile, int step,
                      uint32_t destination)
        : pitch_(weight.pitch_bytes),
          rows_(kept(weight.rows - first_row(tile))),
          columns_(layout.columns - first_column(step)),
          destination_(kept(destination + first_row(0) * kRowPitch + first_column(0) * sizeof(T))) {
      source_ = pointer<uint8_t>(weight.data) + first_row(tile) * pitch_ +
                int64_t{first_column(step)} * sizeof(T);
    }

    __device__ void copy_next(const Layout&, int steps, uint32_t offset, uint64_t) {
      const uint8_t* source = source_;
#pragma unroll
      for (int row = 0; row < kTileRows; row += kRowsPerCopy, source += kRowsPerCopy * pitch_) {
        copy_or_clear_async(destination_ + offset + row * kRowPitch, source,
                            columns_ > 0 && row < rows_);
      }
      source_ += steps * kStepColumns * sizeof(T);
      columns_ -= steps * kStepColumns;
    }

   private:
    __device__ static int first_row(int tile) { return tile * kTileRows + lane() / kRowVectors; }
    __device__ static int first_column(int step) {
      return step * kStepColumns + lane() % kRowVectors * kVectorSize<T>;
    }

    const uint8_t* source_;
    int64_t pitch_;
    int rows_, columns_;  // from this lane's next vector on
    uint32_t destination_;
  };

  class Reader {
   public:
    __device__ Reader(const Layout&, uint32_t step) : rows_(step, lane_row()) {}

    __device__ Fragments load(uint32_t offset, int half) const {
      return {rows_.load(offset, 0, half), rows_.load(offset, kRowsApart, half)};
    }

   private:
    RowReader rows_;
  };
};

}  // namespace mtp::portable
