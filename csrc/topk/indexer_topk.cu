// Each row's k best columns, in three attempts. A guess only decides which one succeeds:
// 1. A sample gives a threshold, and one pass keeps the scores that reach it. If at least k do,
//    and they fit in shared memory, the selection is among those.
// 2. The same selection over the whole row, in two passes. Short rows start here.
// 3. A radix select, for rows whose scores crowd together at the cut.
#include "common/ids.cuh"
#include "topk/guess.cuh"
#include "topk/selection.cuh"

namespace mtp {
namespace topk {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kPortableBlocks = 8;  // in a cluster
// Copies into a pipeline that does not start on a line of shared memory are a tenth slower.
constexpr int kLineBytes = 128;

struct Params {
  TopkRows rows;
  TopkPlan plan;
  int list_bytes;
  int pipeline_vectors;  // for each thread
};

// The list of candidates follows this, and then the pipeline.
struct alignas(kLineBytes) Shared {
  Tally tally;
  int candidate_count;
};
static_assert(sizeof(Shared) + kLineBytes <= 8576, "_TALLY_BYTES in mtp_ops/ops/topk/topk_plan.py");

struct Request {
  int index;
  int token;

  __device__ Request(const TopkRows& rows, uint32_t row)
      : index(rows.next_n == 1 ? row : row / rows.next_n), token(row - index * rows.next_n) {}

  __device__ int length(const TopkRows& rows) const {
    const int64_t width = rows.scores.matrix.columns;
    if (!rows.seq_lens.data) return width;
    const int later = rows.next_n - 1 - token;
    const int64_t tokens = max(read(rows.seq_lens, index), int64_t{later}) - later;
    return min(tokens >> (__ffs(rows.compress_ratio) - 1), width);
  }
};

template <typename T>
__device__ Row<T> piece_of(const Matrix& scores, uint32_t row, int length, int piece_columns) {
  const int first = blockIdx.y * piece_columns,
            width = min(static_cast<int>(scores.columns) - first, piece_columns);
  return {pointer<T>(scores.data) + row * scores.row_stride + first, min(length - first, width),
          width};
}

// Each thread of the cluster prefetches one line.
template <typename T>
__device__ void prefetch_row(const Matrix& scores, uint32_t row, const Cluster& cluster) {
  const int column = (cluster.rank * blockDim.x + threadIdx.x) * (kLineBytes / sizeof(T));
  if (column >= scores.columns) return;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(pointer<T>(scores.data) + row * scores.row_stride + column));
}

// Returns how many reach the threshold, of which the list holds the first `capacity`.
template <typename T>
__device__ int collect(Slice<T>& slice, T threshold, Item* list, int capacity, int* count) {
  slice.for_each_tile([&](const auto& tile) {
    uint32_t set = tile.reaching(threshold);
    Item* next = list + atomicAdd(count, __popc(set));
    if (next + __popc(set) > list + capacity) return;
    while (set) *next++ = tile.item(take_from(set));
  });
  __syncthreads();
  return *count;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    indexer_topk_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(kLineBytes) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Histogram& histogram = shared.tally.histogram;
  const Staging list{memory + sizeof(Shared), p.list_bytes};
  const Staging pipeline{memory + sizeof(Shared) + p.list_bytes,
                         p.pipeline_vectors * static_cast<int>(blockDim.x) * kVectorBytes};
  const TopkRows& rows = p.rows;
  const TopkPlan& plan = p.plan;
  const Cluster cluster{plan.blocks, static_cast<int>(blockIdx.x & (plan.blocks - 1))};
  const uint32_t index = over_power_of_two(blockIdx.x, plan.blocks);
  const Request request(rows, index);
  int* const columns =
      pointer<int>(rows.columns) + (int64_t{index} * gridDim.y + blockIdx.y) * rows.k;
  histogram.clear();
  if (threadIdx.x == 0) {
    shared.tally.member_count = shared.tally.winner_count = shared.candidate_count = 0;
    shared.tally.members.open(cluster);
  }
  __syncthreads();
  wait_for_previous_launch();
  release_next_launch();

  if (plan.prefetches) prefetch_row<T>(rows.scores.matrix, index, cluster);
  const Row<T> row =
      piece_of<T>(rows.scores.matrix, index, request.length(rows), plan.piece_columns);
  if (row.length <= rows.k) {
#pragma unroll 1
    for (int i = cluster.rank * blockDim.x + threadIdx.x; i < rows.k;
         i += cluster.size * blockDim.x) {
      columns[i] = i < row.length ? i : -1;
    }
    return;
  }

  const Selection select{shared.tally, cluster, row.length, rows.k, columns};
  Slice<T> slice(row, cluster, pipeline.start, min(p.pipeline_vectors, kTileVectors));
  if (plan.guesses && row.length >= kShortestGuessed) {
    // The guess is needed first, so its loads go before the slice's.
    const Glance<T> glance(row);
    bool is_hopeful = true;
    if (row.length >= plan.sampled_length) {
      const Sample<T> sample(row, plan.spacing);
      slice.start_loading();
      const Range range = glance.range();
      const LinearBins bins(range.low, range.high);
      sample.count(bins, histogram);
      const Cut cut = histogram.find(Cluster{1, 0}, sample.safe_rank(rows.k));
      histogram.clear();

      const int64_t expected = int64_t{cut.above.all + cut.members.all} * plan.spacing;
      is_hopeful = cut.bin >= 0 && expected <= plan.capacity * cluster.size;
      if (is_hopeful) {
        const float lowest = bins.below(cut.bin);
        Item* const items = static_cast<Item*>(list.start);
        const int count = collect<T>(slice, lowest, items, plan.capacity, &shared.candidate_count);
        // Candidates may crowd into one block. It then puts the cut in the first bin and overfills
        // that, and so the whole cluster gives up.
        if (count > plan.capacity && threadIdx.x == 0) histogram.add(0, rows.k + kMaxMembers);
        Candidates candidates{items, count > plan.capacity ? 0 : count};
        if (select.by_bins(candidates, LinearBins(lowest, range.high), pipeline)) return;
      }
      select.start_over();
    }
    if (is_hopeful) {
      slice.start_loading();
      const Range range = glance.range();
      if (select.by_bins(slice, LinearBins(range.low, range.high), list)) return;
      select.start_over();
    }
  }
  select.by_radix(slice, list);
}

template <typename Kernel>
cudaError_t allow_large_clusters(int device, Kernel kernel) {
  select_device(device);
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

bool is_power_of_two(int value) { return value > 0 && (value & (value - 1)) == 0; }

// The pipeline takes only what the longest slice needs, so that more blocks of short rows run at
// once.
template <typename T>
int pipeline_vectors(const Matrix& scores, const TopkPlan& plan) {
  const bool is_aligned =
      (scores.data | (scores.row_stride | plan.piece_columns) * sizeof(T)) % kVectorBytes == 0;
  const int64_t vectors = ceil_div(plan.piece_columns, kVectorSize<T>) + !is_aligned;
  const int64_t each = ceil_div<int64_t>(vectors, plan.blocks * plan.threads);
  return each <= kTileVectors ? each : kStages * kTileVectors;
}

}  // namespace
}  // namespace topk

void indexer_topk(const CudaStream& stream, const TopkRows& rows, const TopkPlan& plan) {
  using namespace topk;
  require(is_power_of_two(plan.threads) && is_power_of_two(plan.blocks) &&
              is_power_of_two(plan.spacing) && is_power_of_two(rows.compress_ratio),
          "a top-k's threads, blocks, spacing and compression are powers of two");
  require(plan.blocks <= kMaxBlocks && plan.capacity <= plan.threads * kWarpSize,
          "a top-k has at most 16 blocks for a row, and 32 candidates for a thread");
  dispatch_dtype(rows.scores.dtype, [&](auto element) {
    using T = decltype(element);
    const int list_bytes = ceil_div<int>(plan.capacity * sizeof(Item), kLineBytes) * kLineBytes;
    const Params params{rows, plan, list_bytes, pipeline_vectors<T>(rows.scores.matrix, plan)};
    const int shared_bytes =
        sizeof(Shared) + params.list_bytes + params.pipeline_vectors * plan.threads * kVectorBytes;
    if (plan.blocks > kPortableBlocks) {
      check_cuda(allow_large_clusters(stream.device, indexer_topk_kernel<T>),
                 "allow a large cluster");
    }
    launch(stream,
           {dim3(rows.scores.matrix.rows * plan.blocks, plan.pieces), plan.threads, shared_bytes,
            dim3(plan.blocks)},
           indexer_topk_kernel<T>, params);
  });
}

int topk_resident_clusters(int device, int blocks) {
  const auto kernel = topk::indexer_topk_kernel<float>;
  if (blocks > topk::kPortableBlocks && !succeeded(topk::allow_large_clusters(device, kernel))) {
    return 0;
  }
  return resident_clusters_of(device, kernel, blocks, topk::kMaxThreads);
}

}  // namespace mtp
