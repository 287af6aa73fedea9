// Copies rows of 16-bit values into a step's two K-tiles, with zeros past their end.
#pragma once

#include "gemm/register_stream/fragments.cuh"

namespace mtp::registers {

// Several warps may share the rows, and take turns to copy four at a time.
template <int kRows>
class RowCursor {
 public:
  __device__ RowCursor(Address first, int64_t pitch_bytes, int rows, int columns, int step,
                       uint32_t destination, int warp = 0)
      : row_(in_register(warp * kRowsPerCopy + lane() / kVectorsPerRow)),
        rows_(min(rows, kRows)),
        columns_(columns - step * kStepColumns - vector() * kVectorSize<__half>),
        destination_(destination),
        pitch_(pitch_bytes),
        source_(pointer<uint8_t>(first) + row_ * pitch_ + int64_t{step} * kStepBytes +
                vector() * kVectorBytes) {}

  // A NaN past K would spoil a sum even with a weight of zero. Missing rows only spoil their own.
  __device__ void copy_next(int steps, uint32_t offset, int warps = 1) {
    const uint8_t* source = source_;
#pragma unroll(kRows == kTileRows ? kRows / kRowsPerCopy : 1)
    for (int turn = 0; turn < kRows / kRowsPerCopy; ++turn) {
      const int row = row_ + turn * warps * kRowsPerCopy;
      if (row >= rows_) break;
      const uint32_t destination = destination_ + offset + k_tile_offset(row, vector());
#pragma unroll
      for (int i = 0; i < kStepKTiles; ++i) {
        copy_or_clear_async(destination + i * kRows * kKTileBytes, source + i * kKTileBytes,
                            i * kStepColumns / kStepKTiles < columns_);
      }
      source += warps * kRowsPerCopy * pitch_;
    }
    source_ += steps * kStepBytes;
    columns_ -= steps * kStepColumns;
  }

 private:
  static constexpr int kRowsPerCopy = kWarpSize / kVectorsPerRow;
  static constexpr int kStepBytes = kStepKTiles * kKTileBytes;

  __device__ static int vector() { return lane() % kVectorsPerRow; }

  uint32_t row_, rows_;
  int columns_;  // from this lane's next vector to the end of its row
  uint32_t destination_;
  int64_t pitch_;
  const uint8_t* source_;
};

}  // namespace mtp::registers
