// Where each request's rows start in a packed batch.
#include <cub/block/block_scan.cuh>

#include "common/ids.cuh"
#include "common/launch.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kLongest = int64_t{1} << 31;  // past any batch, and no sum overflows

// One block.
__global__ void __launch_bounds__(kThreads)
    row_offsets_kernel(const Ids lengths, int64_t* offsets) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  wait_for_previous_launch();
  release_next_launch();
  int64_t earlier = 0;
  for (int64_t first = 0; first <= lengths.rows; first += kThreads) {
    const int64_t request = first + threadIdx.x;
    const int64_t length = request < lengths.rows ? read(lengths, request) : 0;
    int64_t offset, total;
    Scan(storage).ExclusiveSum(min(max(length, int64_t{0}), kLongest), offset, total);
    if (request <= lengths.rows) offsets[request] = earlier + offset;
    earlier += total;
    __syncthreads();
  }
}

}  // namespace

void row_offsets(const Queue& queue, const Ids& lengths, Address offsets) {
  launch(queue, {dim3(1), kThreads}, row_offsets_kernel, lengths, pointer<int64_t>(offsets));
}

}  // namespace mtp
