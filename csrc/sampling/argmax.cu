// Argmax over the last dimension. Few rows are cut into chunks, so that they fill the device.
#include <cub/block/block_reduce.cuh>

#include "common/argmax_key.cuh"
#include "common/launch.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct ArgmaxParams {
  Matrix logits;
  int chunks;
  Address scratch;
  Address tokens;
  Address values;
};

// The result is valid in thread 0.
__device__ ArgmaxKey block_maximum(ArgmaxKey key) {
  using Reduce = cub::BlockReduce<ArgmaxKey, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  return Reduce(storage).Reduce(key, [](ArgmaxKey a, ArgmaxKey b) { return max(a, b); });
}

template <typename T, int kPack>
__device__ uint32_t highest_rank(const Pack<T, kPack>& pack) {
  if constexpr (sizeof(T) == 2 && kPack == kVectorSize<T>) {
    // Ranking each 16-bit value would cost more time than reading it.
    using Pair = PairOf<T>;
    const auto pairs = cuda::std::bit_cast<Pack<Pair, kPack / 2>>(pack);
    const Pair top = __hmax2_nan(__hmax2_nan(pairs.get(0), pairs.get(1)),
                                 __hmax2_nan(pairs.get(2), pairs.get(3)));
    return rank_of(__hmax_nan(top.x, top.y));
  } else {
    uint32_t rank = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) rank = max(rank, rank_of(pack.get(i)));
    return rank;
  }
}

// There is a block for each row (x) and chunk (y).
template <typename T, int kPack>
__global__ void __launch_bounds__(kThreads) argmax_kernel(const ArgmaxParams p) {
  using Vector = Pack<T, kPack>;
  wait_for_previous_launch();
  release_next_launch();

  // A row is a lead of single values up to the first aligned address, whole packs, then a tail.
  const int64_t row = blockIdx.x;
  const int64_t stride = p.logits.column_stride;
  const uint32_t width = p.logits.columns;
  const T* values = pointer<T>(p.logits.data) + row * p.logits.row_stride;
  const uint32_t to_aligned = -reinterpret_cast<Address>(values) % sizeof(Vector) / sizeof(T);
  const uint32_t lead = min(to_aligned, width);
  const uint32_t packs = (width - lead) / kPack;
  const Vector* body = reinterpret_cast<const Vector*>(values + lead);

  // Scan: remember only which pack holds this thread's first maximum.
  const uint32_t packs_per_chunk = ceil_div<uint32_t>(packs, p.chunks);
  const uint32_t end = min(packs, (blockIdx.y + 1) * packs_per_chunk);
  uint32_t best_rank = 0;
  uint32_t best_index = 0;
  for (uint32_t first = blockIdx.y * packs_per_chunk + threadIdx.x; first < end;
       first += kThreads * kLoadsInFlight) {
    Vector loaded[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const uint32_t index = first + load * kThreads;
      if (index < end) loaded[load] = body[index * stride];
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const uint32_t index = first + load * kThreads;
      const uint32_t rank = index < end ? highest_rank(loaded[load]) : 0;
      if (rank > best_rank) {
        best_rank = rank;
        best_index = index;
      }
    }
  }

  // Resolve that pack to a column, and add the lead and the tail.
  ArgmaxKey key = 0;
  if (best_rank) {
    const Vector best = body[best_index * stride];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      key = max(key, make_key(rank_of(best.get(i)), lead + best_index * kPack + i));
    }
  }
  if (blockIdx.y == 0 && threadIdx.x < width - packs * kPack) {
    const uint32_t column = threadIdx.x < lead ? threadIdx.x : threadIdx.x + packs * kPack;
    key = max(key, make_key(rank_of(values[column]), column));
  }

  key = block_maximum(key);
  if (threadIdx.x != 0) return;
  if (p.chunks == 1) {
    store_winner<T>(key, row, p.tokens, p.values);
  } else {
    pointer<ArgmaxKey>(p.scratch)[row * p.chunks + blockIdx.y] = key;
  }
}

// There is a block for each row.
template <typename T>
__global__ void __launch_bounds__(kThreads) argmax_merge_kernel(const ArgmaxParams p) {
  wait_for_previous_launch();
  release_next_launch();
  const int64_t row = blockIdx.x;
  ArgmaxKey key = 0;
  for (int chunk = threadIdx.x; chunk < p.chunks; chunk += kThreads) {
    key = max(key, pointer<ArgmaxKey>(p.scratch)[row * p.chunks + chunk]);
  }
  key = block_maximum(key);
  if (threadIdx.x == 0) store_winner<T>(key, row, p.tokens, p.values);
}

}  // namespace

void argmax(const CudaStream& stream, DType dtype, const Matrix& logits, int chunks,
            Address scratch, Address tokens, Address values) {
  const ArgmaxParams params{logits, chunks, scratch, tokens, values};
  dispatch_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    launch(stream, {dim3(logits.rows, chunks), kThreads},
           logits.column_stride == 1 ? argmax_kernel<T, kVectorSize<T>> : argmax_kernel<T, 1>,
           params);
    if (chunks > 1) launch(stream, {dim3(logits.rows), kThreads}, argmax_merge_kernel<T>, params);
  });
}

}  // namespace mtp
