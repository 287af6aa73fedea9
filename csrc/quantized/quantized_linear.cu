// Projections through quantised weights: the portable loop for a few tokens, and for many the
// expansion of a weight, which torch's matmul then reads.
#include "gemm/portable/launch.cuh"
#include "quantized/packed_weights.cuh"

namespace mtp {
namespace {

using namespace portable;

constexpr int kExpandingWarps = 8;

// A warp expands one record, which the reader wants in shared memory.
template <typename Weights>
__global__ void __launch_bounds__(kExpandingWarps* kWarpSize)
    expand_records_kernel(const PortableWeight weight, int64_t count, int steps,
                          const __grid_constant__ RecordLayout layout) {
  extern __shared__ __align__(kVectorBytes) uint8_t memory[];
  wait_for_previous_launch();
  const int64_t index = int64_t{blockIdx.x} * kExpandingWarps + threadIdx.y;
  if (index >= count) return;
  const int64_t tile = index / steps, step = index - tile * steps;
  const uint32_t record = shared_address(memory) + threadIdx.y * layout.step_bytes;
  typename Weights::Cursor(layout, weight, tile, step, record)
      .copy_next(layout, 0, 0, evict_first_policy());
  commit_copies();
  await_copies<0>();
  __syncwarp();
  const typename Weights::Reader reader(layout, record);
  const Fragments halves[kHalves] = {reader.load(0, 0), reader.load(0, 1)};
  LaneRow* output = pointer<LaneRow>(weight.output);
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const int64_t start =
        ((tile * kTileRows + row * kRowsApart + lane_row()) * steps + step) * kStepColumns;
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      output[(start + lane_column(half)) / kLaneColumns] = halves[half].rows[row];
  }
}

}  // namespace

void quantized_linear(const CudaStream& stream, const PortableProducts& products,
                      const PortablePlan& plan, const RecordLayout& layout) {
  dispatch_records(products.dtype, layout, [&](auto weights) {
    launch_stream<decltype(weights)>(stream, products, plan, layout);
  });
}

void expand_records(const CudaStream& stream, DType dtype, const PortableWeight& weight, int steps,
                    const RecordLayout& layout) {
  const int64_t count = int64_t{ceil_div(weight.rows, kTileRows)} * steps;
  const LaunchShape shape{dim3(ceil_div<int64_t>(count, kExpandingWarps)),
                          dim3(kWarpSize, kExpandingWarps), kExpandingWarps * layout.step_bytes};
  dispatch_records(dtype, layout, [&](auto weights) {
    launch(stream, shape, expand_records_kernel<decltype(weights)>, weight, count, steps, layout);
  });
}

}  // namespace mtp
