// A decoder layer's projections and the MTP stem's: the weight stream with an epilogue that stores
// the product. Where the rows are too few to fill the device, a cluster of blocks shares each
// tile's K.
#include <cooperative_groups.h>

#include "common/cluster.cuh"
#include "gemm/weight_stream/launch.cuh"

namespace mtp {
namespace {

constexpr int kMaxSplits = 8;
// A thread finishes a quad of one token's rows together.
constexpr int kGroupQuads = kGroupRows / kQuad;

template <typename T>
struct ProjectionParams {
  Destination<T> of_weight[kMaxWeights];
  bool raw_sums;  // the outputs are then the unrounded fp32 sums
};

#if __CUDA_ARCH__ >= 900
// Sums the same place in the shared memory of some neighbouring blocks.
template <int kBlocks>
__device__ Quad sum_across_cluster(const float* own, int first_rank) {
  Quad parts[kBlocks];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    parts[block] = *cooperative_groups::this_cluster().map_shared_rank(
        reinterpret_cast<const Quad*>(own), first_rank + block);
  }
  Quad sums = parts[0];
#pragma unroll
  for (int block = 1; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sums.set(i, sums.get(i) + parts[block].get(i));
  }
  return sums;
}
#endif

// This epilogue serves plans with one tile for each block.
template <typename T, int kTokens>
class ProjectionEpilogue {
 public:
  using Params = ProjectionParams<T>;

  static int shared_bytes(const Tiling& tiling) {
    return tiling.tokens * pitch(tiling) * sizeof(float);
  }

  __device__ ProjectionEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : to_(params.of_weight[tiling.weight()]),
        raw_sums_(params.raw_sums),
        tiling_(tiling),
        partial_(reinterpret_cast<float*>(shared)) {}

  // Leaves this block's partial sums in shared memory as [token][row].
  __device__ void consume(TileSums<kTokens>& sums, int) {
    using Sums = TileSums<kTokens>;
    sync_multiplying_threads(tiling_);  // a slower warp may still be reading the last stage
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      if (Sums::token(slot) >= tiling_.tokens) continue;
#pragma unroll
      for (int half = 0; half < Sums::kHalves; ++half) {
        partial_[Sums::token(slot) * pitch(tiling_) + Sums::row(half)] = sums.at(half, slot);
      }
    }
  }

  // A group finishes its own rows, and the blocks of the cluster take the tokens in turn. Memory
  // idles until this ends, so it has few instructions and no division.
  __device__ void finish() {
    const int first = threadIdx.x / kGroupThreads * kGroupRows + threadIdx.x % kGroupQuads * kQuad;
    const int row = tiling_.first_row_in_weight(0) + first;
    const int count = min(tiling_.tile_rows - first, to_.rows - row);
    const int tokens = count > 0 ? tiling_.tokens : 0;
    const auto biases = count > 0 ? to_.load(to_.bias.values, row, count) : Pack<T, kQuad>{};
    sync_splits();
    for (int token = threadIdx.x % kGroupThreads / kGroupQuads * gridDim.x + blockIdx.x;
         token < tokens; token += kGroupThreads / kGroupQuads * gridDim.x) {
      const int64_t at = int64_t{token} * to_.rows + row;
      const auto residuals = to_.load(to_.residual, at, count);
      const Quad sums = sum_splits(partial_ + token * pitch(tiling_) + first);
      if (raw_sums_) {
        to_.store(sums, reinterpret_cast<float*>(to_.output) + at, count);
      } else {
        to_.store(to_.finish(sums, biases, residuals), to_.output + at, count);
      }
    }
    await_other_readers();
  }

 private:
  // The padding spreads a warp's stores over all banks.
  __host__ __device__ static int pitch(const Tiling& tiling) {
    return tiling.groups * kGroupRows + kQuad;
  }

  __device__ static void sync_splits() {
    if (gridDim.x > 1) return publish_to_cluster();
    __syncthreads();
  }

  // Shared memory must outlive the other blocks' reads. The barrier is relaxed, so as not to wait
  // for the stores.
  __device__ static void await_other_readers() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1)
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // The sum is always in the order of the splits, so that it is deterministic.
  __device__ static Quad sum_splits(const float* own) {
#if __CUDA_ARCH__ >= 900
    // With pairs, a cluster holds the splits of two tiles.
    const int first =
        kTokens == kWideTokens ? cooperative_groups::this_cluster().block_rank() - blockIdx.x : 0;
    if (gridDim.x == 2) return sum_across_cluster<2>(own, first);
    if (gridDim.x == 4) return sum_across_cluster<4>(own, first);
    if (gridDim.x == kMaxSplits) return sum_across_cluster<kMaxSplits>(own, first);
#endif
    return *reinterpret_cast<const Quad*>(own);
  }

  const Destination<T>& to_;
  const bool& raw_sums_;
  const Tiling& tiling_;
  float* partial_;
};

}  // namespace

// This epilogue has no state, so 96 registers do. They also leave room for a block of the norm,
// without which the two launches could not overlap.
template <typename T>
constexpr int hopper::kMaxGroups<kWideTokens, ProjectionEpilogue<T, kWideTokens>> = 4;

void linear(const CudaStream& stream, const Products& products, const StreamPlan& plan,
            const std::vector<Address>& outputs, Address residual, bool raw_sums) {
  require(!products.empty() && products.size() <= kMaxWeights && outputs.size() == products.size(),
          "linear takes one to four products, and an output for each");
  const int pair = plan.paired ? 2 : 1;
  require(
      plan.row_blocks == ceil_div(make_tiling(products, plan).rows, pair * plan.tile_rows) * pair &&
          plan.splits * pair <= kMaxSplits && cuda::std::has_single_bit<unsigned>(plan.splits),
      "linear needs a block for each tile, and clusters of 1, 2, 4 or 8");
  dispatch_16_bits(products[0].dtype, [&](auto element) {
    using T = decltype(element);
    ProjectionParams<T> params{{}, raw_sums};
    for (size_t i = 0; i < products.size(); ++i) {
      params.of_weight[i] = {Bias<T>(products[i]), outputs[i], i == 0 ? residual : 0,
                             static_cast<int>(products[i].weight.rows), plan.tile_rows};
    }
    launch_weight_stream<T, ProjectionEpilogue>(stream, products, plan, params);
  });
}

int resident_clusters(int device, int splits) {
  using Epilogue = ProjectionEpilogue<__half, 16>;
  const auto kernel = hopper::weight_stream_kernel<__half, 16, 1, Epilogue>;
  return resident_clusters_of(device, kernel, splits, hopper::kMaxThreads<16, Epilogue>);
}

}  // namespace mtp
