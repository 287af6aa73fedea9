// A decoder layer's projections and the MTP stem's: the weight stream with an epilogue that stores
// the product. Where the rows are too few to fill the device, a cluster of blocks shares each
// tile's depth.
#include <cooperative_groups.h>

#include "weight_stream/launch.cuh"

namespace mtp {
namespace {

constexpr int kMaxSplits = 8;

template <typename T>
struct Destination {
  Bias<T> bias;
  T* output;
  float* sums;        // if given, it takes the unrounded sums, and the output nothing
  const T* residual;  // optional, laid out as the output
  int rows;
};

template <typename T>
struct ProjectionParams {
  Destination<T> of_weight[kMaxWeights];
};

// For one tile a block.
template <typename T, int kTokens>
class ProjectionEpilogue {
 public:
  using Params = ProjectionParams<T>;

  static int shared_bytes(const Tiling& tiling) {
    return tiling.tokens * pitch(tiling) * sizeof(float);
  }

  __device__ ProjectionEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : to_(params.of_weight[tiling.weight()]),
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

  // Each block of the cluster adds up a share of the tile, always in the order of the splits.
  __device__ void finish() {
    const int splits = gridDim.x;
    const int first_row = tiling_.first_row_in_weight(0);
    const int rows = min(tiling_.tile_rows, to_.rows - first_row);
    const int quads = ceil_div(rows, kQuad);
    const int items = tiling_.tokens * quads;
    const int end = items * (blockIdx.x + 1) / splits;
    sync_splits();
    for (int item = items * blockIdx.x / splits + threadIdx.x; item < end; item += blockDim.x) {
      const int token = item / quads;
      const int first = item % quads * kQuad;
      const int64_t at = int64_t{token} * to_.rows + first_row + first;
      float biases[kQuad], residuals[kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (first + i >= rows) continue;
        biases[i] = to_.bias.of_row(first_row + first + i);
        if (to_.residual) residuals[i] = to_.residual[at + i];
      }
      Quad parts[kMaxSplits] = {};
#pragma unroll
      for (int split = 0; split < kMaxSplits; ++split) {
        if (split < splits) parts[split] = load_quad(split, token * pitch(tiling_) + first);
      }
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (first + i >= rows) continue;
        float sum = 0.0f;
#pragma unroll
        for (const Quad& part : parts) sum += part.get(i);
        if (to_.sums) {
          to_.sums[at + i] = sum;
          continue;
        }
        const T product = to_.bias.add(sum, biases[i]);
        to_.output[at + i] =
            to_.residual ? static_cast<T>(static_cast<float>(product) + residuals[i]) : product;
      }
    }
    await_other_readers();
  }

 private:
  static constexpr int kQuad = 4;
  using Quad = Pack<float, kQuad>;

  // The padding spreads a warp's stores over all banks.
  __host__ __device__ static int pitch(const Tiling& tiling) {
    return tiling.groups * kGroupRows + kQuad;
  }

  __device__ static void sync_splits() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // Shared memory must outlive the other blocks' reads. Relaxed, so as not to wait for the stores.
  __device__ static void await_other_readers() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1)
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  __device__ Quad load_quad(int split, int offset) const {
    float* source = partial_ + offset;
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) source = cooperative_groups::this_cluster().map_shared_rank(source, split);
#endif
    return *reinterpret_cast<const Quad*>(source);
  }

  const Destination<T>& to_;
  const Tiling& tiling_;
  float* partial_;
};

}  // namespace

void linear(const Queue& queue, const Products& products, const StreamPlan& plan,
            const std::vector<Address>& outputs, Address residual, bool raw_sums) {
  require(!products.empty() && products.size() <= kMaxWeights && outputs.size() == products.size(),
          "linear takes one to three products, and an output for each");
  require(plan.row_blocks == ceil_div(make_tiling(products, plan).rows, plan.tile_rows) &&
              plan.splits <= kMaxSplits,
          "linear needs a block for each tile, and at most eight splits");
  dispatch_dtype(products[0].dtype, [&](auto element) {
    using T = decltype(element);
    ProjectionParams<T> params{};
    for (size_t i = 0; i < products.size(); ++i) {
      params.of_weight[i] = {
          Bias<T>(products[i]), pointer<T>(outputs[i]), pointer<float>(raw_sums ? outputs[i] : 0),
          pointer<T>(i == 0 ? residual : 0), static_cast<int>(products[i].weight.rows)};
    }
    launch_weight_stream<T, ProjectionEpilogue>(queue, products, plan, params);
  });
}

int resident_clusters(int device, int splits) {
  const auto kernel = hopper::weight_stream_kernel<__half, 16, ProjectionEpilogue<__half, 16>>;
  return resident_clusters_of(device, kernel, splits, hopper::kMaxThreads<16>);
}

}  // namespace mtp
