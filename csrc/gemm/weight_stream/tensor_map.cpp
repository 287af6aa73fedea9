#include "gemm/weight_stream/tensor_map.h"

#include "common/error.h"

namespace mtp {
namespace {

constexpr int kBoxRowBytes = 128;
constexpr int kDriverApiVersion = 12000;

// The function is looked up at run time, so that the module imports on a machine with no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                              kDriverApiVersion, cudaEnableDefault, nullptr),
             "find cuTensorMapEncodeTiled");
  require(function != nullptr, "this driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The innermost dimension comes first, and has no stride.
template <int kRank>
CUtensorMap make_map(Address data, int element_bytes, const cuuint64_t (&sizes)[kRank],
                     const cuuint64_t (&stride_bytes)[kRank - 1], const cuuint32_t (&box)[kRank]) {
  static const auto encode = find_encoder();
  const cuuint32_t element_steps[] = {1, 1, 1};
  const auto type =
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, kRank, reinterpret_cast<void*>(data), sizes, stride_bytes, box,
             element_steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("mtp-ops could not describe a matrix to the copy engine: CUresult " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap k_tile_map(const Matrix& matrix, int element_bytes, int box_rows) {
  return make_map<2>(matrix.data, element_bytes,
                     {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)},
                     {cuuint64_t(matrix.row_stride * element_bytes)},
                     {cuuint32_t(kBoxRowBytes / element_bytes), cuuint32_t(box_rows)});
}

CUtensorMap k_tiles_map(const Matrix& matrix, int box_rows, int box_k_tiles) {
  constexpr int kElementBytes = 2, kColumns = kBoxRowBytes / kElementBytes;
  require(matrix.columns % kColumns == 0, "the rows must be whole K-tiles");
  return make_map<3>(matrix.data, kElementBytes,
                     {kColumns, cuuint64_t(matrix.rows), cuuint64_t(matrix.columns / kColumns)},
                     {cuuint64_t(matrix.row_stride * kElementBytes), kBoxRowBytes},
                     {kColumns, cuuint32_t(box_rows), cuuint32_t(box_k_tiles)});
}

}  // namespace mtp
