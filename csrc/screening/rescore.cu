// The exact logits of the survivors. Their rows are gathered into K-tiles and multiplied by the
// weight stream's own routines, so each logit has the bits that the unscreened head would give it.
#include <algorithm>

#include "gemm/leaders.cuh"
#include "gemm/weight_stream/hopper_loop.cuh"
#include "sampling/gumbel.cuh"
#include "screening/gather.cuh"

namespace mtp::screen {
namespace {

// The first threads multiply, and the others gather.
constexpr int kMultiplyingThreads = kTallestGather / kGroupRows * kGroupThreads;
constexpr int kThreads = kMultiplyingThreads + kGatherThreads;
// This limit lets the launch before this one run on the same multiprocessor.
constexpr int kMaxRegisters = 96;
constexpr int kSpareSharedBytes = 4096;

template <typename T>
struct RescoreParams {
  Product product;
  Bias<T> bias;
  Screen screen;
  Noise noise;
  HeadOutputs outputs;
  int stage_bytes;
};

// After this, a stage is complete, and the one before it is free. The two kinds of thread meet here
// from different code.
__device__ void sync_on_stage() { asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory"); }

// A group reads 64 rows even of a lower tile. What lies past it gives sums that nobody uses.
template <typename T, int kTokens>
__device__ void multiply_stage(TileSums<kTokens>& sums, const uint8_t* stage,
                               const GatherPlan& plan, int warp, int k_tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int tokens_offset = plan.tile_rows * kKTileBytes;
  const int first_row = warp * kWarpRows & -kGroupRows;
  if (first_row >= plan.tile_rows) return;
  const uint64_t first_k_tile = hopper::k_tile_descriptor(shared_address(stage));
  uint64_t weights = hopper::skip_bytes(first_k_tile, first_row * kKTileBytes);
  uint64_t activations = hopper::skip_bytes(first_k_tile, tokens_offset);
  hopper::publish_shared_writes();
  hopper::pin(sums);
#pragma unroll 2
  for (int index = 0; index < k_tiles; ++index) {
    hopper::multiply_k_tile<T>(sums, weights, activations);
    weights = hopper::skip_bytes(weights, plan.k_tile_bytes);
    activations = hopper::skip_bytes(activations, plan.k_tile_bytes);
  }
  hopper::await_products();
  hopper::pin(sums);
#else
  __trap();
#endif
}

// Few logits come here, so one copy of the code serves all of a tile's.
__device__ __noinline__ uint32_t noisy_rank(const Noise& noise, int token, int row, float logit) {
  return rank_of(RowNoise(noise, token).score(logit, token_of(noise, row)));
}

// Raises `winners`, a key for each of this thread's slots, with a tile's logits. A row counts
// only for the tokens that it survived for, so a guess does not depend on the rest of the batch.
template <typename T, int kTokens>
__device__ void offer_tile(TileSums<kTokens>& sums, const RescoreParams<T>& p,
                           const Survivors& survivors, int first, int end, ArgmaxKey* winners) {
  using Sums = TileSums<kTokens>;
#pragma unroll
  for (int half = 0; half < Sums::kHalves; ++half) {
    const int index = first + Sums::row(half);
    if (index >= end) continue;
    const int row = survivors.row(index);
    const float row_bias = p.bias.of_row(row);
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      const int token = Sums::token(slot);
      if (token >= p.screen.tokens || !survivors.is_for(index, token)) continue;
      const T logit = p.bias.add(sums.at(half, slot), row_bias);
      const uint32_t rank =
          p.noise.counters ? noisy_rank(p.noise, token, row, logit) : rank_of(logit);
      winners[slot] = max(winners[slot], make_key(rank, row));
    }
  }
}

template <typename T, int kTokens>
__device__ void rescore_list(const RescoreParams<T>& p, uint8_t* pipeline,
                             const Survivors& survivors, ArgmaxKey* winners) {
  const int count = __shfl_sync(kFullWarp, survivors.count(), 0);  // as a uniform value
  if (count == 0) return;
  const GatherPlan plan(count, p.stage_bytes, kTokens, p.product.weight.columns * sizeof(T));
  const int warp = hopper::first_thread_of_warp() / kWarpSize;

  if (warp >= kMultiplyingThreads / kWarpSize) {
    Gather<T, kTokens> gather(plan, p.product, survivors, shared_address(pipeline),
                              threadIdx.x - kMultiplyingThreads);
#pragma unroll 1
    for (int stage = 1; stage < kGatherStages; ++stage) gather.start_stage();
    for (int first = 0; first < count; first += plan.tile_rows) {
      for (int k_tile = 0; k_tile < plan.k_tiles; k_tile += plan.k_tiles_per_stage) {
        __pipeline_wait_prior(kGatherStages - 2);
        sync_on_stage();
        gather.start_stage();
      }
    }
    return;
  }

  uint32_t stage = 0;
  for (int first = 0; first < count; first += plan.tile_rows) {
    TileSums<kTokens> sums{};
    for (int k_tile = 0; k_tile < plan.k_tiles; k_tile += plan.k_tiles_per_stage, ++stage) {
      sync_on_stage();
      multiply_stage<T, kTokens>(sums, pipeline + stage % kGatherStages * p.stage_bytes, plan, warp,
                                 min(plan.k_tiles_per_stage, plan.k_tiles - k_tile));
    }
    offer_tile(sums, p, survivors, first, min(first + plan.tile_rows, count), winners);
  }
}

// Shared memory holds the pipeline, then the list, which is longer than a group can read past the
// pipeline.
static_assert(sizeof(Survivors) >= kGroupRows * kKTileBytes);

template <typename T, int kTokens>
__global__ void __maxnreg__(kMaxRegisters)
    rescore_kernel(const __grid_constant__ RescoreParams<T> p) {
  extern __shared__ uint8_t unaligned[];
  uint8_t* pipeline = unaligned + -shared_address(unaligned) % hopper::kSwizzleAlignment;
  Survivors& survivors = *reinterpret_cast<Survivors*>(pipeline + kGatherStages * p.stage_bytes);

  survivors.find(p.screen);
  ArgmaxKey winners[TileSums<kTokens>::kSlots] = {};
  rescore_list<T, kTokens>(p, pipeline, survivors, winners);
  release_next_launch();
  const ArgmaxKey key =
      max_over_block<kTokens>(kMultiplyingThreads, reinterpret_cast<ArgmaxKey*>(pipeline),
                              [&](int slot) { return winners[slot]; });
  merge_winners<T>(key, p.product.activations.rows, gridDim.x, p.outputs);
}

template <typename T>
auto choose_kernel(int tokens) {
  require(tokens <= kMaxTokens, "there are too many tokens to rescore");
  if (tokens <= 16) return rescore_kernel<T, 16>;
  return tokens <= 32 ? rescore_kernel<T, 32> : rescore_kernel<T, 64>;
}

}  // namespace

void rescore(const CudaStream& stream, const Product& product, const Screen& screen,
             const Noise& noise, const HeadOutputs& outputs) {
  constexpr int kFixedBytes = hopper::kSwizzleAlignment + sizeof(Survivors);
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, stream.device) -
                   kFixedBytes - kSpareSharedBytes;
  const int stage_bytes =
      room / kGatherStages / hopper::kSwizzleAlignment * hopper::kSwizzleAlignment;
  const int rows = product.weight.rows;
  const int blocks = std::clamp(device_attribute(cudaDevAttrMultiProcessorCount, stream.device),
                                ceil_div(rows, kShareRows), ceil_div(rows, kRunRows));
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    launch(stream, {dim3(blocks), kThreads, kFixedBytes + kGatherStages * stage_bytes},
           choose_kernel<T>(product.activations.rows),
           RescoreParams<T>{product, Bias<T>(product), screen, noise, outputs, stage_bytes});
  });
}

}  // namespace mtp::screen
