// Finds each token's cut: the key that a row's ceiling must reach for the row to be rescored.
#include <cub/block/block_reduce.cuh>

#include "common/row_batches.cuh"
#include "common/warp.cuh"
#include "screen/screen.cuh"
#include "weight_stream/tile.cuh"

namespace mtp::screen {
namespace {

constexpr int kThreads = kRowThreads;
constexpr int kMaxLeaders = 1024;

// This thread's share of a dot product.
template <typename T>
__device__ float partial_dot(const T* first_row, const T* second_row, int depth) {
  using Vector = Pack<T, kVectorSize<T>>;
  const int vectors = depth / kVectorSize<T>;
  float sum = 0.0f;
  for (int first = 0; first < vectors; first += kRowBatch) {
    Vector a[kRowLoads], b[kRowLoads];
    for_each_in_batch(first, vectors, [&](int slot, int at) {
      a[slot] = reinterpret_cast<const Vector*>(first_row)[at];
      b[slot] = reinterpret_cast<const Vector*>(second_row)[at];
    });
    for_each_in_batch(first, vectors, [&](int slot, int) {
#pragma unroll
      for (int i = 0; i < kVectorSize<T>; ++i) {
        sum = fmaf(static_cast<float>(a[slot].get(i)), static_cast<float>(b[slot].get(i)), sum);
      }
    });
  }
  return sum;
}

// A block for each token. The cut is the lowest logit that the leader can have.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    certain_cut_kernel(const Product product, const Bias<T> bias, const Screen screen, int blocks) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const int token = blockIdx.x;
  // In this order: the rescorer reads the ceilings while this launch runs.
  wait_for_previous_launch();
  release_next_launch();

  // Each warp finds the leader for itself.
  ArgmaxKey leader = 0;
#pragma unroll 8
  for (int block = lane(); block < blocks; block += kWarpSize) {
    leader = max(leader, pointer<ArgmaxKey>(screen.block_leaders)[token * blocks + block]);
  }
  const uint32_t row = ~static_cast<uint32_t>(warp_max(leader));

  // This sum and the rescorer's each lie within the drift of the true one.
  const float drift = pointer<RowTerms>(screen.row_terms)[row].drift;
  const float length = pointer<TokenTerms>(screen.token_terms)[token].length;
  const float row_bias = bias.of_row(row);
  const Matrix &weight = product.weight, &activations = product.activations;
  const float sum = Reduce(storage).Sum(
      partial_dot(pointer<T>(weight.data) + row * weight.row_stride,
                  pointer<T>(activations.data) + token * activations.row_stride, weight.columns));
  if (threadIdx.x == 0) {
    const T lowest = bias.add(sum - 2 * drift * length, row_bias);
    pointer<ArgmaxKey>(screen.cuts)[token] =
        isnan(static_cast<float>(lowest)) ? 0 : make_key(rank_of(lowest), row);
  }
}

// A block for each token. The cut is the leader that `guesses` - 1 other blocks' leaders beat, so
// at least that many rows reach it.
__global__ void __launch_bounds__(kThreads)
    guessed_cut_kernel(const Screen screen, int blocks, int guesses) {
  extern __shared__ ArgmaxKey leaders[];
  const int token = blockIdx.x;
  wait_for_previous_launch();
  release_next_launch();

  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    leaders[block] = pointer<ArgmaxKey>(screen.block_leaders)[token * blocks + block];
  }
  __syncthreads();

  // No two keys are equal, since each has its row in it.
  ArgmaxKey& cut = pointer<ArgmaxKey>(screen.cuts)[token];
  if (blocks < guesses && threadIdx.x == 0) cut = 0;
  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    const ArgmaxKey own = leaders[block];
    int better = 0;
#pragma unroll 8
    for (int other = 0; other < blocks; ++other) better += leaders[other] > own;
    if (better == guesses - 1) cut = own;
  }
}

}  // namespace

void cut(const Queue& queue, const Product& product, const Screen& screen, int blocks,
         int guesses) {
  const dim3 grid(product.activations.rows);
  if (screen.bits == 4) {
    require(blocks <= kMaxLeaders && guesses > 0, "a guess takes at most 1024 blocks, and a row");
    // In whole vectors, since the compiler reads the keys in pairs.
    const int shared_bytes = ceil_div<int>(blocks * sizeof(ArgmaxKey), kVectorBytes) * kVectorBytes;
    leave_room_for_a_ring(queue.device, guessed_cut_kernel);
    return launch(queue, {grid, kThreads, shared_bytes}, guessed_cut_kernel, screen, blocks,
                  guesses);
  }
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    leave_room_for_a_ring(queue.device, certain_cut_kernel<T>);
    launch(queue, {grid, kThreads}, certain_cut_kernel<T>, product, Bias<T>(product), screen,
           blocks);
  });
}

}  // namespace mtp::screen
