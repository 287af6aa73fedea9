// The weight stream on sm_90a: one thread keeps a pipeline of stages full through the copy engine
// while up to four warp groups multiply from it.
#pragma once

#include "common/launch.cuh"
#include "gemm/weight_stream/hopper_ptx.cuh"
#include "gemm/weight_stream/k_tile.cuh"

namespace mtp::hopper {

// With four groups a thread has 96 registers, too few for the sums of 128 tokens and an epilogue's
// state.
template <int kTokens, typename Epilogue>
constexpr int kMaxGroups = kTokens <= 64 ? 4 : 3;
template <int kTokens, typename Epilogue>
constexpr int kMaxThreads = kMaxGroups<kTokens, Epilogue> * kGroupThreads + kWarpSize;

// Shared memory holds the stages, and then their barriers. A stage has some K-tiles, each with
// weight rows and then token rows.
struct Pipeline {
  int stages;
  int k_tiles_per_stage;
  int early_stages;
  int weight_bytes;  // in one K-tile
  int k_tile_bytes;

  __host__ __device__ int stage_bytes() const { return k_tiles_per_stage * k_tile_bytes; }
  __host__ __device__ int data_bytes() const { return stages * stage_bytes(); }
  int shared_bytes() const { return kSwizzleAlignment + data_bytes() + 2 * stages * kBarrierBytes; }

  __device__ int k_tile(int stage, int index) const {
    return stage * stage_bytes() + index * k_tile_bytes;
  }
  __device__ int filled(int stage) const { return data_bytes() + stage * kBarrierBytes; }
  __device__ int drained(int stage) const { return filled(stages + stage); }
};

struct WeightMaps {
  CUtensorMap maps[kMaxWeights];
};

struct PipelineState {
  int stage = 0;
  int parity = 0;

  __device__ void advance(const Pipeline& pipeline) {
    if (++stage < pipeline.stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// This is a block's share of K, in steps of one stage.
struct KRange {
  int first;
  int steps;

  __device__ KRange(int k, int step_columns) {
    const int all_steps = ceil_div(k, step_columns);
    first = all_steps * blockIdx.x / gridDim.x;
    steps = all_steps * (blockIdx.x + 1) / gridDim.x - first;
  }
};

// Every block reads all activations from L2, whose speed is not far above memory's. Where they are
// many beside the weight's bytes, two blocks form a pair that reads them once, and moves in step.
// A screen's token tile decides that, and for 16-bit weights the plan does.
template <typename T, int kTokens>
constexpr int kPairSize = sizeof(T) == 1 && kTokens >= 32 ? 2 : 1;

template <typename T>
constexpr bool kMaySplit = sizeof(T) == 2;

// A cluster is (splits, pair), and a pair's blocks have the same share of K.
template <typename T>
__device__ int rank_in_cluster(int place_in_pair) {
  return kMaySplit<T> ? place_in_pair * gridDim.x + blockIdx.x : place_in_pair;
}

// The second block of a pair may end on a tile past the last row, which loads no weights.
template <int kPair>
__device__ int waves_of_pair(const Tiling& tiling) {
  return tiling.waves(blockIdx.y - blockIdx.y % kPair);
}

// The shuffle tells the compiler that the value is uniform, as wgmma's operands and branches must
// be.
__device__ inline int first_thread_of_warp() { return __shfl_sync(kFullWarp, threadIdx.x, 0); }

template <typename T, int kPair>
__device__ void load_tiles(const CUtensorMap& weights, const CUtensorMap& activations,
                           const Tiling& tiling, const Pipeline& pipeline, uint32_t base) {
  constexpr int kKTileColumns = kKTileBytes / sizeof(T);
  const int step_columns = pipeline.k_tiles_per_stage * kKTileColumns;
  const KRange range(tiling.k, step_columns);
  const int loads = waves_of_pair<kPair>(tiling) * range.steps;
  // The weight is read once, so it should not push the activations or anything else out of L2.
  const uint64_t read_once = evict_first_policy();
  const uint64_t read_often = evict_normal_policy();

  const auto load_k_tiles = [&](const CUtensorMap& map, int offset, int row, int load, int stage,
                                uint64_t policy) {
    const int column = (range.first + load % range.steps) * step_columns;
#pragma unroll 1
    for (int k_tile = 0; k_tile < pipeline.k_tiles_per_stage; ++k_tile) {
      load_box(base + pipeline.k_tile(stage, k_tile) + offset, map, row,
               column + k_tile * kKTileColumns, base + pipeline.filled(stage), policy);
    }
  };
  const auto load_weights = [&](int load, int stage) {
    arrive_expecting(base + pipeline.filled(stage),
                     pipeline.k_tiles_per_stage * (tiling.tile_rows + tiling.tokens) * kKTileBytes);
    load_k_tiles(weights, 0, tiling.first_row_in_weight(load / range.steps), load, stage,
                 read_once);
  };
  const auto load_activations = [&](int load, int stage) {
    if constexpr (kPair == 1)
      return load_k_tiles(activations, pipeline.weight_bytes, 0, load, stage, read_often);
    const int column = ((kMaySplit<T> ? range.first : 0) + load % range.steps) * step_columns;
    const uint16_t pair = 1 << rank_in_cluster<T>(0) | 1 << rank_in_cluster<T>(1);
#pragma unroll 1
    for (int k_tile = (blockIdx.y + load) % kPair; k_tile < pipeline.k_tiles_per_stage;
         k_tile += kPair) {
      multicast_box(base + pipeline.k_tile(stage, k_tile) + pipeline.weight_bytes, activations, 0,
                    column + k_tile * kKTileColumns, base + pipeline.filled(stage), pair);
    }
  };

  // Prefetch some weights while the norm still runs, and fill the pipeline when it ends. Asking for
  // more would put the norm's own loads, and then its result, at the back of a long queue.
  const int first_round = min(loads, pipeline.stages);
  const int early = min(first_round, pipeline.early_stages);
  for (int load = 0; load < early; ++load) load_weights(load, load);
  wait_for_previous_launch();
  for (int load = 0; load < first_round; ++load) {
    if (load >= early) load_weights(load, load);
    load_activations(load, load);
  }

  // From then on, refill each stage as soon as it is drained.
  PipelineState position;
  for (int load = first_round; load < loads; ++load, position.advance(pipeline)) {
    wait(base + pipeline.drained(position.stage), position.parity);
    load_weights(load, position.stage);
    load_activations(load, position.stage);
  }
  // Memory is about to fall idle, so let the next kernel begin to ask for its data.
  release_next_launch();
}

// Starts the products of a group's rows in one K-tile. Every exact logit is summed by this.
template <typename T, typename Sums>
__device__ void multiply_k_tile(Sums& sums, uint64_t weights, uint64_t activations) {
  begin_products();
#pragma unroll
  for (int offset = 0; offset < kKTileBytes; offset += kProductBytes) {
    multiply<T>(sums, skip_bytes(weights, offset), skip_bytes(activations, offset));
  }
  commit_products();
}

// Tensor cores take no 4-bit values, so these pass through registers. `weights` is the whole tile.
template <int kTokens>
__device__ void multiply_packed_k_tile(TileSums<kTokens, int32_t>& sums, uint32_t weights,
                                       uint64_t activations) {
  constexpr int kProducts = kKTileBytes / kProductBytes;
  uint32_t high[kProducts][4], low[kProducts][4];
#pragma unroll
  for (int i = 0; i < kProducts; ++i) {
    load_weight_fragments(high[i], weights, i);
    unpack_nibbles(high[i], low[i]);
  }
  begin_products();
#pragma unroll
  for (int i = 0; i < kProducts; ++i) {
    multiply(sums, high[i], skip_bytes(activations, i * kProductBytes));
    multiply(sums, low[i], skip_bytes(activations, i * kProductBytes + kTokens * kKTileBytes));
  }
  commit_products();
  await_products();
}

template <typename T, int kTokens, int kPair, typename Epilogue>
__device__ void multiply_tiles(const Tiling& tiling, const Pipeline& pipeline, uint32_t base,
                               Epilogue& epilogue) {
  const KRange range(tiling.k, pipeline.k_tiles_per_stage * kKTileBytes / sizeof(T));
  const int group_offset = first_thread_of_warp() / kGroupThreads * kGroupRows * kKTileBytes;
  const int waves = waves_of_pair<kPair>(tiling);
  PipelineState position;
  for (int wave = 0; wave < waves; ++wave) {
    SumsOf<T, kTokens> sums{};
    for (int step = 0; step < range.steps; ++step, position.advance(pipeline)) {
      wait(base + pipeline.filled(position.stage), position.parity);
      pin(sums);
#pragma unroll 1
      for (int index = 0; index < pipeline.k_tiles_per_stage; ++index) {
        const uint64_t k_tile = k_tile_descriptor(base + pipeline.k_tile(position.stage, index));
        const uint64_t weights = skip_bytes(k_tile, group_offset);
        const uint64_t activations = skip_bytes(k_tile, pipeline.weight_bytes);
        if constexpr (kIsPacked<T>) {
          multiply_packed_k_tile(sums, base + pipeline.k_tile(position.stage, index), activations);
        } else {
          multiply_k_tile<T>(sums, weights, activations);
        }
      }
      await_products();
      pin(sums);
      if (const int lane = threadIdx.x % kWarpSize; lane < kPair) {
        const uint32_t drained = base + pipeline.drained(position.stage);
        kPair == 1 ? arrive(drained) : arrive_in_block(drained, rank_in_cluster<T>(lane));
      }
    }
    epilogue.consume(sums, wave);
  }
}

template <typename T, int kTokens, int kPair, typename Epilogue>
__global__ void __launch_bounds__((kMaxThreads<kTokens, Epilogue>), 1)
    weight_stream_kernel(const __grid_constant__ WeightMaps weight_maps,
                         const __grid_constant__ CUtensorMap activations, const Tiling tiling,
                         const Pipeline pipeline,
                         const __grid_constant__ typename Epilogue::Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t unaligned[];
  uint8_t* shared = unaligned + -shared_address(unaligned) % kSwizzleAlignment;
  const uint32_t base = shared_address(shared);
  const int loading_thread = tiling.multiplying_threads();
  const CUtensorMap& weights = weight_maps.maps[tiling.weight()];

  if (threadIdx.x == loading_thread) {
    prefetch_map(weights);
    prefetch_map(activations);
  }
  if (threadIdx.x < pipeline.stages) {
    init_barrier(base + pipeline.filled(threadIdx.x), 1);
    init_barrier(base + pipeline.drained(threadIdx.x),
                 kPair * tiling.multiplying_threads() / kWarpSize);
    publish_shared_writes();
  }
  __syncthreads();
  if constexpr (kPair > 1) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  Epilogue epilogue(params, tiling, shared);
  if (first_thread_of_warp() < loading_thread) {
    wait_for_previous_launch();
    multiply_tiles<T, kTokens, kPair>(tiling, pipeline, base, epilogue);
  } else {
    if (threadIdx.x == loading_thread)
      load_tiles<T, kPair>(weights, activations, tiling, pipeline, base);
    __syncwarp();
    wait_for_previous_launch();
  }
  // A block must not end while its partner can still signal it. An epilogue that sums splits has
  // cluster barriers of its own, which see to that and must not lie inside another.
  const bool awaits_partner = kPair > 1 && !(kMaySplit<T> && gridDim.x > 1);
  if (awaits_partner) __cluster_barrier_arrive();
  epilogue.finish();
  if (awaits_partner) __cluster_barrier_wait();
#else
  __trap();
#endif
}

}  // namespace mtp::hopper
