// What the portable loop and its readers of weights agree on.
//
// A step is 128 columns of K, in two halves. In each half a lane has 16 neighbouring columns, of
// two weight rows that are 8 apart and of one token. The tensor cores would have a lane's columns
// scattered, but a sum over K does not care which columns meet in one instruction.
//
// A reader of weights has
//   Element                              the 16-bit type that it gives
//   Layout                               what the host passes, with a tile's step_bytes
//   Cursor(layout, weight, tile, step)   whose copy_next(...) starts to copy a step, and moves on
//   Reader(layout, address)              whose load(offset, half) gives a lane's Fragments
#pragma once

#include "common/async_copy.cuh"
#include "gemm/portable/portable.h"

namespace mtp::portable {

constexpr int kTileRows = 16;
constexpr int kStepColumns = 128;
constexpr int kHalves = 2;
constexpr int kHalfColumns = kStepColumns / kHalves;
constexpr int kLanesPerRow = 4;
constexpr int kLaneColumns = kHalfColumns / kLanesPerRow;
constexpr int kLaneRows = 2;
constexpr int kRowsApart = kTileRows / kLaneRows;

// A step's row of 16-bit values is padded, so that eight lanes' vectors cover all banks.
constexpr int kRowVectors = kStepColumns / kVectorSize<__half>;
constexpr int kRowPitch = (kRowVectors + 1) * kVectorBytes;
constexpr int kRowsPerCopy = kWarpSize / kRowVectors;

// Each word has two neighbouring columns.
using LaneRow = Pack<__half, kLaneColumns>;
struct Fragments {
  LaneRow rows[kLaneRows];
};

__device__ inline int lane() { return threadIdx.x % kWarpSize; }
__device__ inline int lane_row() { return lane() / kLanesPerRow; }
__device__ inline int lane_column(int half) {
  return half * kHalfColumns + lane() % kLanesPerRow * kLaneColumns;
}

// The compiler would compute such a value again in every step, rather than give it a register.
// The loop has no time for that, and a shuffle hides where the value came from.
__device__ inline uint32_t kept(uint32_t value) { return __shfl_sync(kFullWarp, value, lane()); }

// Reads a lane's part of a step's rows of 16-bit values.
class RowReader {
 public:
  __device__ RowReader(uint32_t rows, int first_row)
      : first_(kept(rows + first_row * kRowPitch + lane_column(0) * sizeof(__half))) {}

  __device__ LaneRow load(uint32_t offset, int row, int half) const {
    return load_shared<LaneRow>(first_ + offset + row * kRowPitch +
                                half * kHalfColumns * sizeof(__half));
  }

 private:
  uint32_t first_;
};

}  // namespace mtp::portable
