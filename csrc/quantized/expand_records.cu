// Expands a quantised weight for torch's matmul, which multiplies many tokens faster than we do.
#include "common/launch.cuh"
#include "quantized/packed_weights.cuh"

namespace mtp {
namespace {

using namespace registers;

constexpr int kWarps = 8;
constexpr int kRowVectors = kStepKTiles * kVectorsPerRow;
// The padding spreads a warp's stores over all banks.
using Rows = Quad[kTileRows][kRowVectors + 1];

// A warp expands one record. Its shared memory takes the record, and then the rows, so that it
// writes long runs.
template <typename Weights>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    expand_records_kernel(const StreamedWeight weight, int64_t count, int steps,
                          const __grid_constant__ RecordLayout layout) {
  __shared__ Rows memory[kWarps];
  wait_for_previous_launch();
  Rows& rows = memory[threadIdx.x / kWarpSize];
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (index >= count) return;
  const int64_t tile = index / steps, step = index - tile * steps;
  const uint32_t record = shared_address(rows);
  typename Weights::Cursor(layout, weight, tile, step, record).copy_next(layout, 0, 0);
  commit_copies();
  await_copies<0>();
  __syncwarp();
  Fragments weights = typename Weights::Reader(layout, record).load(0);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kLaneRows * kRowVectors; ++i) {
    const int row = i / kRowVectors, vector = i % kRowVectors;
    rows[lane_row() + row * kRowsApart][vector].words[lane() % kLanesPerRow] =
        weights.at(vector / 2, row, vector % 2);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kTileRows * kRowVectors; i += kWarpSize) {
    const int row = (i + lane()) / kRowVectors, vector = lane() % kRowVectors;
    pointer<Quad>(weight.output)[((tile * kTileRows + row) * steps + step) * kRowVectors + vector] =
        rows[row][vector];
  }
}

}  // namespace

void expand_records(const CudaStream& stream, DType dtype, const StreamedWeight& weight, int steps,
                    const RecordLayout& layout) {
  const int64_t count = int64_t{ceil_div(weight.rows, kTileRows)} * steps;
  const LaunchShape shape{dim3(ceil_div<int64_t>(count, kWarps)), kWarps * kWarpSize};
  dispatch_records<E4m3>(dtype, layout, [&](auto weights) {
    launch(stream, shape, expand_records_kernel<decltype(weights)>, weight, count, steps, layout);
  });
}

}  // namespace mtp
