// Sorts the columns that a top-k chose, with a block for each row. They fall into buckets, in each
// of which every key counts those that beat it. If a bucket is crowded, a merge sort takes over.
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/std/functional>

#include "common/ids.cuh"
#include "common/values.cuh"
#include "topk/bins.cuh"
#include "topk/topk.h"

namespace mtp {
namespace topk {
namespace {

constexpr int kThreadKeys = 4;  // and buckets
constexpr int kFullestBucket = 256;
constexpr float kColumnHeight = 0x1p-16f;  // so that every column's is ordinary

struct OrderParams {
  Values scores;
  const int* columns;
  bool by_score;
  Ids ordered;
  Address values;
};

// What a key is sorted by, as a float that never rises where the key falls.
__device__ float height_of(const OrderParams& p, ArgmaxKey key) {
  return p.by_score ? float_of_rank(key >> 32) : index_of(key) * -kColumnHeight;
}

__device__ void store(const OrderParams& p, int place, int column) {
  write(p.ordered, blockIdx.x, place, column);
  if (!p.values || column < 0) return;
  // The score is read again, because the key has lost a zero's sign and a NaN's bits.
  const int64_t from = blockIdx.x * p.scores.matrix.row_stride + column;
  const int64_t to = blockIdx.x * p.ordered.columns + place;
  if (p.scores.dtype == DType::kFloat32) {
    pointer<uint32_t>(p.values)[to] = pointer<uint32_t>(p.scores.matrix.data)[from];
  } else {
    pointer<uint16_t>(p.values)[to] = pointer<uint16_t>(p.scores.matrix.data)[from];
  }
}

template <int kThreads>
struct Shared {
  static constexpr int kSize = kThreads * kThreadKeys;
  using Sort = cub::BlockMergeSort<ArgmaxKey, kThreads, kThreadKeys>;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  alignas(kVectorBytes) int starts[kSize + 1];  // each bucket's count at first
  union {
    ArgmaxKey keys[kSize];
    typename Sort::TempStorage sort;
  };
  typename Scan::TempStorage scan;
  Range warp_ranges[kThreads / kWarpSize];
};

// This covers the block's keys, of which key 0 is absent.
template <int kThreads>
__device__ Range range_of(const OrderParams& p, const ArgmaxKey (&keys)[kThreadKeys],
                          Range* of_warps) {
  Range range = Range::empty();
#pragma unroll
  for (ArgmaxKey key : keys) {
    if (key) range.include(height_of(p, key));
  }
  range = range.of_warp();
  if (lane() == 0) of_warps[threadIdx.x / kWarpSize] = range;
  __syncthreads();
  return of_warps[lane() % (kThreads / kWarpSize)].of_warp();
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    order_topk_kernel(const __grid_constant__ OrderParams p) {
  using Memory = Shared<kThreads>;
  using Counts = Pack<int, kThreadKeys>;
  extern __shared__ __align__(16) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  Counts& own_buckets = reinterpret_cast<Counts*>(shared.starts)[threadIdx.x];
  const int k = p.ordered.columns;
  own_buckets = {};
  wait_for_previous_launch();
  release_next_launch();

  // Load the keys, and count them into buckets.
  int columns[kThreadKeys], slots[kThreadKeys];
  ArgmaxKey keys[kThreadKeys];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    const int place = i * kThreads + threadIdx.x;
    columns[i] = place < k ? p.columns[int64_t{blockIdx.x} * k + place] : -1;
  }
  float scores[kThreadKeys] = {};
  if (p.by_score) {
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i)
      scores[i] = read(p.scores, blockIdx.x, max(columns[i], 0));
  }
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i)
    keys[i] = columns[i] < 0 ? 0 : make_key(rank_of(scores[i]), columns[i]);
  const Range range = range_of<kThreads>(p, keys, shared.warp_ranges);
  const LinearBins bins(range.low, range.high);
  const auto bucket_of = [&](ArgmaxKey key) {
    return static_cast<int>(bins.depth(height_of(p, key)) * (Memory::kSize - 1));
  };
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i)
    slots[i] = keys[i] ? atomicAdd(&shared.starts[bucket_of(keys[i])], 1) : 0;
  __syncthreads();

  // Turn the counts into starts.
  const Counts counts = own_buckets;
  Counts starts;
  int sum = 0, fullest = 0, start, present;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) sum += counts.get(i), fullest = max(fullest, counts.get(i));
  typename Memory::Scan(shared.scan).ExclusiveSum(sum, start, present);
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) starts.set(i, start), start += counts.get(i);
  own_buckets = starts;
  if (threadIdx.x == 0) shared.starts[Memory::kSize] = present;

  if (__syncthreads_or(fullest > kFullestBucket)) {
    typename Memory::Sort(shared.sort).Sort(keys, cuda::std::greater<>{});
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      const int place = threadIdx.x * kThreadKeys + i;
      if (place < k) store(p, place, index_of(keys[i]));
    }
    return;
  }

  // Neighbouring threads now take keys of the same bucket, and so read and write side by side.
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    if (keys[i]) shared.keys[shared.starts[bucket_of(keys[i])] + slots[i]] = keys[i];
  }
  __syncthreads();
  int places[kThreadKeys];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    places[i] = i * kThreads + threadIdx.x, columns[i] = -1;
    if (places[i] >= present) continue;
    const ArgmaxKey key = shared.keys[places[i]];
    const int first = shared.starts[bucket_of(key)], end = shared.starts[bucket_of(key) + 1];
    places[i] = first, columns[i] = index_of(key);
#pragma unroll 4
    for (int other = first; other < end; ++other) places[i] += shared.keys[other] > key;
  }
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    if (places[i] < k) store(p, places[i], columns[i]);
  }
}

// Launches the smallest block that holds a row's keys.
template <int kThreads>
void launch_fitting(const CudaStream& stream, const OrderParams& params) {
  if constexpr (kThreads > 4 * kWarpSize) {
    if (params.ordered.columns <= kThreads / 2 * kThreadKeys) {
      return launch_fitting<kThreads / 2>(stream, params);
    }
  }
  launch(stream, {dim3(params.ordered.rows), kThreads, sizeof(Shared<kThreads>)},
         order_topk_kernel<kThreads>, params);
}

}  // namespace
}  // namespace topk

void order_topk(const CudaStream& stream, const Values& scores, Address columns, bool by_score,
                const Ids& ordered, Address values) {
  require(ordered.columns <= kMaxOrdered, "k is too large to order");
  topk::launch_fitting<kMaxOrdered / topk::kThreadKeys>(
      stream, {scores, pointer<int>(columns), by_score, ordered, values});
}

}  // namespace mtp
