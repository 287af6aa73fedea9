// Reads and writes ids and lengths of either width.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

__device__ inline int64_t read(const Ids& ids, int64_t row, int64_t column = 0) {
  const int64_t at = row * ids.row_stride + column * ids.column_stride;
  return ids.is_int64 ? pointer<int64_t>(ids.data)[at] : pointer<int32_t>(ids.data)[at];
}

__device__ inline void write(const Ids& ids, int64_t row, int64_t column, int64_t value) {
  const int64_t at = row * ids.row_stride + column * ids.column_stride;
  if (ids.is_int64) {
    pointer<int64_t>(ids.data)[at] = value;
  } else {
    pointer<int32_t>(ids.data)[at] = value;
  }
}

__device__ inline bool within(int64_t index, int64_t size) { return index >= 0 && index < size; }

}  // namespace mtp
