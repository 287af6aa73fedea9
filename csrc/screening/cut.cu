// Finds each token's cut: the key that a row's ceiling must reach for the row to be rescored.
// On the way, it checks the leaders and a few fixed rows against their hashes.
#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "common/row_batches.cuh"
#include "common/warp.cuh"
#include "gemm/weight_stream/tile.cuh"
#include "screening/row_hash.cuh"
#include "screening/screen.cuh"

namespace mtp::screen {
namespace {

constexpr int kThreads = kRowThreads;
constexpr int kMaxLeaders = 1024;
// The samples are spread evenly from the first row to the last. The grid ends with a block for
// each.
constexpr int kSampleRows = 8;

struct RowSums {
  HashSum hash;
  float dot;
};
using Reduce = cub::BlockReduce<RowSums, kThreads>;
using Storage = Reduce::TempStorage;

// Marks the copy as stale if the row has changed. With kDots, thread 0 gets the row's product with
// this block's token, from the same loads.
template <typename T, bool kDots>
__device__ float check_row(const Product& product, const Screen& screen, Storage& storage,
                           uint32_t row) {
  using Vector = Pack<T, kVectorSize<T>>;
  const Matrix &weight = product.weight, &activations = product.activations;
  const T* weights = pointer<T>(weight.data) + row * weight.row_stride;
  const T* inputs = pointer<T>(activations.data) + blockIdx.x * activations.row_stride;
  const uint32_t stored_hash = pointer<uint32_t>(screen.row_hashes)[row];

  const int vectors = weight.columns / kVectorSize<T>;
  RowSums sums{};
  for (int first = 0; first < vectors; first += kRowBatch) {
    Vector a[kRowLoads], b[kRowLoads];
    for_each_in_batch(first, vectors, [&](int slot, int at) {
      a[slot] = reinterpret_cast<const Vector*>(weights)[at];
      if constexpr (kDots) b[slot] = reinterpret_cast<const Vector*>(inputs)[at];
    });
    for_each_in_batch(first, vectors, [&](int slot, int at) {
      sums.hash += hash_share<T>(a[slot], at);
      if constexpr (kDots) {
#pragma unroll
        for (int i = 0; i < kVectorSize<T>; ++i) {
          sums.dot = fmaf(static_cast<float>(a[slot].get(i)), static_cast<float>(b[slot].get(i)),
                          sums.dot);
        }
      }
    });
  }
  sums = Reduce(storage).Reduce(sums, [](const RowSums& a, const RowSums& b) {
    return RowSums{a.hash + b.hash, a.dot + b.dot};
  });
  if (threadIdx.x == 0 && hash_of(sums.hash) != stored_hash) {
    *pointer<int32_t>(screen.stale) = 1;
    *pointer<int32_t>(screen.stale_on_host) = 1;
  }
  return sums.dot;
}

// Returns false in a block that has no sample. The norm has waited for all earlier work, so a
// sample need not wait for the estimates.
template <typename T>
__device__ bool check_sample(const Product& product, const Screen& screen, Storage& storage) {
  if (blockIdx.x + kSampleRows < gridDim.x) return false;
  release_next_launch();
  const int sample = blockIdx.x + kSampleRows - gridDim.x;
  check_row<T, false>(product, screen, storage,
                      (product.weight.rows - 1) * sample / (kSampleRows - 1));
  return true;
}

// Each warp finds it for itself.
__device__ uint32_t leading_row(const Screen& screen, int token, int blocks) {
  ArgmaxKey leader = 0;
#pragma unroll 8
  for (int block = lane(); block < blocks; block += kWarpSize) {
    leader = max(leader, pointer<ArgmaxKey>(screen.block_leaders)[token * blocks + block]);
  }
  return index_of(warp_max(leader));
}

// There is a block for each token. The cut is the lowest logit that the leader can have.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    certain_cut_kernel(const Product product, const Bias<T> bias, const Screen screen, int blocks) {
  __shared__ Storage storage;
  if (check_sample<T>(product, screen, storage)) return;
  const int token = blockIdx.x;
  // The wait comes first, because the rescorer reads the ceilings while this launch runs.
  wait_for_previous_launch();
  release_next_launch();
  const uint32_t row = leading_row(screen, token, blocks);

  // This sum and the rescorer's each lie within the drift of the true one.
  const float drift = pointer<RowTerms>(screen.row_terms)[row].drift;
  const float length = pointer<TokenTerms>(screen.token_terms)[token].length;
  const float row_bias = bias.of_row(row);
  const float sum = check_row<T, true>(product, screen, storage, row);
  if (threadIdx.x == 0) {
    const T lowest = bias.add(sum - 2 * drift * length, row_bias);
    pointer<ArgmaxKey>(screen.cuts)[token] =
        isnan(static_cast<float>(lowest)) ? 0 : make_key(rank_of(lowest), row);
  }
}

// There is a block for each token. The cut is the leader that `guesses` - 1 other blocks' leaders
// beat, so at least that many rows reach it. Meanwhile a second block for each token checks its
// leader.
__global__ void __launch_bounds__(kThreads)
    guessed_cut_kernel(const Product product, const Screen screen, int blocks, int guesses) {
  using AnyHalf = __half;  // only the bits are read
  extern __shared__ ArgmaxKey leaders[];
  // A launch may ask for all shared memory as dynamic, which leaves none to be static.
  Storage& storage = *reinterpret_cast<Storage*>(leaders);
  if (check_sample<AnyHalf>(product, screen, storage)) return;
  const int token = blockIdx.x;
  wait_for_previous_launch();
  release_next_launch();
  if (token >= screen.tokens) {
    check_row<AnyHalf, false>(product, screen, storage,
                              leading_row(screen, token - screen.tokens, blocks));
    return;
  }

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

void cut(const CudaStream& stream, const Product& product, const Screen& screen, int blocks,
         int guesses) {
  const dim3 grid(screen.tokens * (screen.bits == 4 ? 2 : 1) + kSampleRows);
  if (screen.bits == 4) {
    require(blocks <= kMaxLeaders && guesses > 0, "a guess takes at most 1024 blocks, and a row");
    // The size is in whole vectors, since the compiler reads the keys in pairs.
    const int key_bytes = ceil_div<int>(blocks * sizeof(ArgmaxKey), kVectorBytes) * kVectorBytes;
    const int shared_bytes = std::max<int>(key_bytes, sizeof(Storage));
    leave_room_for_a_pipeline(stream.device, guessed_cut_kernel);
    return launch(stream, {grid, kThreads, shared_bytes}, guessed_cut_kernel, product, screen,
                  blocks, guesses);
  }
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    leave_room_for_a_pipeline(stream.device, certain_cut_kernel<T>);
    launch(stream, {grid, kThreads}, certain_cut_kernel<T>, product, Bias<T>(product), screen,
           blocks);
  });
}

}  // namespace mtp::screen
