// Stores the offsets of a packed batch, for kernels whose blocks would each have to sum them.
#include "common/launch.cuh"
#include "drafting/row_offsets.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;

// One block does all the work.
__global__ void __launch_bounds__(kThreads)
    row_offsets_kernel(const Ids lengths, int64_t* offsets) {
  __shared__ RowOffsets<kThreads>::Storage storage;
  wait_for_previous_launch();
  release_next_launch();
  RowOffsets<kThreads> sums(storage);
  for (int64_t first = 0; first <= lengths.rows; first += kThreads) {
    const int64_t request = first + threadIdx.x;
    const int64_t offset = sums.next(packed_length(lengths, request));
    if (request <= lengths.rows) offsets[request] = offset;
    __syncthreads();
  }
}

}  // namespace

void row_offsets(const CudaStream& stream, const Ids& lengths, Address offsets) {
  launch(stream, {dim3(1), kThreads}, row_offsets_kernel, lengths, pointer<int64_t>(offsets));
}

}  // namespace mtp
