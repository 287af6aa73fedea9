// Sorts the columns that a top-k chose, with a block for each row.
#include <cub/block/block_merge_sort.cuh>

#include "common/argmax_key.cuh"
#include "common/ids.cuh"
#include "common/launch.cuh"
#include "topk/topk.h"

namespace mtp {
namespace {

constexpr int kThreadKeys = 4;

struct OrderParams {
  Values scores;
  const int* columns;
  bool by_score;
  Ids ordered;
  Address values;
};

template <typename T>
__device__ T score_at(const OrderParams& p, int column) {
  return pointer<T>(p.scores.matrix.data)[blockIdx.x * p.scores.matrix.row_stride + column];
}

__device__ uint32_t rank_at(const OrderParams& p, int column) {
  if (p.scores.dtype == DType::kFloat32) return rank_of(score_at<float>(p, column));
  const uint16_t bits = score_at<uint16_t>(p, column);
  return p.scores.dtype == DType::kFloat16 ? rank_of(__ushort_as_half(bits))
                                           : rank_of(__ushort_as_bfloat16(bits));
}

struct Descending {
  __device__ bool operator()(ArgmaxKey first, ArgmaxKey second) const { return first > second; }
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    order_topk_kernel(const __grid_constant__ OrderParams p) {
  using Sort = cub::BlockMergeSort<ArgmaxKey, kThreads, kThreadKeys>;
  __shared__ typename Sort::TempStorage storage;
  const int k = p.ordered.columns;
  const int64_t row_start = int64_t{blockIdx.x} * k;
  wait_for_previous_launch();
  release_next_launch();

  int columns[kThreadKeys];
  ArgmaxKey keys[kThreadKeys];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    const int place = i * kThreads + threadIdx.x;
    columns[i] = place < k ? p.columns[row_start + place] : -1;
  }
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    keys[i] = columns[i] < 0 ? 0 : make_key(p.by_score ? rank_at(p, columns[i]) : 0, columns[i]);
  }
  Sort(storage).Sort(keys, Descending{});

#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    const int place = threadIdx.x * kThreadKeys + i, column = ~static_cast<uint32_t>(keys[i]);
    if (place >= k) break;
    write(p.ordered, blockIdx.x, place, column);
    if (!p.values || column < 0) continue;
    // Not from the key, which has lost a zero's sign and a NaN's bits.
    if (p.scores.dtype == DType::kFloat32) {
      pointer<uint32_t>(p.values)[row_start + place] = score_at<uint32_t>(p, column);
    } else {
      pointer<uint16_t>(p.values)[row_start + place] = score_at<uint16_t>(p, column);
    }
  }
}

// With the smallest block that holds a row's keys.
template <int kThreads>
void launch_fitting(const Queue& queue, const OrderParams& params) {
  if constexpr (kThreads > 2 * kWarpSize) {
    if (params.ordered.columns <= kThreads / 2 * kThreadKeys)
      return launch_fitting<kThreads / 2>(queue, params);
  }
  launch(queue, {dim3(params.ordered.rows), kThreads}, order_topk_kernel<kThreads>, params);
}

}  // namespace

void order_topk(const Queue& queue, const Values& scores, Address columns, bool by_score,
                const Ids& ordered, Address values) {
  require(ordered.columns <= kMaxOrdered, "k is too large to order");
  launch_fitting<kMaxOrdered / kThreadKeys>(
      queue, {scores, pointer<int>(columns), by_score, ordered, values});
}

}  // namespace mtp
