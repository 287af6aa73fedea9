// Reads values whose type is known only at run time.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

__device__ inline float read(const Values& values, int64_t row, int64_t column) {
  const Matrix& matrix = values.matrix;
  const int64_t at = row * matrix.row_stride + column * matrix.column_stride;
  if (values.dtype == DType::kFloat32) return pointer<float>(matrix.data)[at];
  if (values.dtype == DType::kFloat16) return pointer<__half>(matrix.data)[at];
  return pointer<__nv_bfloat16>(matrix.data)[at];
}

}  // namespace mtp
