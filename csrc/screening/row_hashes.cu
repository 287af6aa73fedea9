// Hashes every row of a weight, in one read of it.
#include "common/warp.cuh"
#include "screening/row_hash.cuh"

namespace mtp {
namespace screen {
namespace {

using Vector = Pack<uint32_t, kVectorSize<uint32_t>>;
constexpr int kLoadsInFlight = 4;

// There is a warp for each row.
__global__ void __launch_bounds__(kItemThreads)
    row_hashes_kernel(const Matrix weight, int element_bytes, Address hashes) {
  wait_for_previous_launch();
  const int64_t row = warp_item();
  if (row >= weight.rows) return;
  const Vector* values = pointer<Vector>(weight.data + row * weight.row_stride * element_bytes);
  const int vectors = weight.columns * element_bytes / kVectorBytes;

  HashSum sum = 0;
  for (int first = lane(); first < vectors; first += kLoadsInFlight * kWarpSize) {
    Vector loaded[kLoadsInFlight] = {};  // zeros add nothing
#pragma unroll
    for (int slot = 0; slot < kLoadsInFlight; ++slot) {
      if (first + slot * kWarpSize < vectors) loaded[slot] = values[first + slot * kWarpSize];
    }
#pragma unroll
    for (int slot = 0; slot < kLoadsInFlight; ++slot) {
      sum += hash_share<uint32_t>(loaded[slot], first + slot * kWarpSize);
    }
  }
  sum = warp_sum(sum);
  if (lane() == 0) pointer<uint32_t>(hashes)[row] = hash_of(sum);
}

}  // namespace
}  // namespace screen

void row_hashes(const CudaStream& stream, const Matrix& weight, int element_bytes, Address hashes) {
  launch(stream, warp_for_each(weight.rows), screen::row_hashes_kernel, weight, element_bytes,
         hashes);
}

}  // namespace mtp
