// The register stream on sm_90a, for records. The copy engine fills the pipeline, which leaves the
// other warps only their arithmetic, and wgmma multiplies more than 16 tokens.
#pragma once

#include "gemm/register_stream/block.cuh"
#include "gemm/weight_stream/hopper_ptx.cuh"
#include "gemm/weight_stream/tensor_map.h"

namespace mtp::registers {

// Multiplies by wgmma, for which a team has whole groups of four warps.
template <typename T, int kTokens>
class GroupProducts {
 public:
  __device__ explicit GroupProducts(uint32_t activations) : activations_(activations) {}

  // While a group waits for its products, the others dequantise.
  __device__ void add(Fragments (&weights)[1], uint32_t offset) {
    const uint64_t step = hopper::k_tile_descriptor(activations_ + offset);
#pragma unroll
    for (int i = 0; i < kSlices * 4; ++i) asm volatile("" : "+r"(weights[0].slices[i / 4][i % 4]));
    hopper::pin(sums[0]);
    hopper::begin_products();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int at =
          slice / kKTileSlices * kTokens * kKTileBytes + slice % kKTileSlices * kProductBytes;
      hopper::multiply<T>(sums[0], weights[0].slices[slice], hopper::skip_bytes(step, at));
    }
    hopper::commit_products();
    hopper::await_products();
    hopper::pin(sums[0]);
  }

  TileSums<kTokens> sums[1] = {};

 private:
  uint32_t activations_;
};

// A stage has some steps for each team: first all their K-tiles of tokens, and then each tile's
// records, which are neighbours in memory too. The barriers follow the stages.
template <typename Weights, int kTokens>
struct HopperLoop {
  using T = typename Weights::Element;
  using Products = cuda::std::conditional_t<kTokens <= 16, WarpProducts<T, kTokens, 1>,
                                            GroupProducts<T, kTokens>>;

  static constexpr int kWarpTiles = 1;
  static constexpr int kLoadingThreads = kWarpSize;
  static constexpr int kMaxThreads = (kTokens <= 16   ? 24
                                      : kTokens == 64 ? 16
                                                      : 12) *
                                         kWarpSize +
                                     kLoadingThreads;
  static constexpr int kMaxTeams = kMaxThreads / kWarpSize;
  static constexpr int kMaxTeamSteps = 8;
  // After wgmma the compiler drops a warp's barrier, and racecheck then needs every lane to arrive.
  static constexpr int kArrivals = kTokens <= 16 ? 1 : kWarpSize;
  static constexpr int kMaxStages = kWarpSize;
  static constexpr int kTokenBytes = kStepKTiles * kTokens * kKTileBytes;

  struct Extra {
    CUtensorMap activations;

    explicit Extra(const Params<Weights>& p)
        : activations(k_tiles_map(p.activations, kTokens, p.stage_steps * kStepKTiles)) {}
  };

  static int stage_bytes(const Params<Weights>& p) {
    const int bytes = p.stage_steps * (kTokenBytes + p.block_tiles * p.layout.step_bytes);
    return ceil_div(bytes, hopper::kSwizzleAlignment) * hopper::kSwizzleAlignment;
  }
  static int pipeline_bytes(const Params<Weights>& p) {
    return hopper::kSwizzleAlignment + p.plan.stages * (p.stage_bytes + 2 * hopper::kBarrierBytes);
  }

  // This is a place in the ring of stages.
  struct Stage {
    uint32_t offset = 0, filled, parity = 0;
    int left;

    __device__ Stage(const Params<Weights>& p, uint32_t memory)
        : filled(memory + p.plan.stages * p.stage_bytes), left(p.plan.stages) {}

    __device__ uint32_t drained() const { return filled + hopper::kBarrierBytes; }
    __device__ void advance(const Params<Weights>& p, int stages = 1) {
      offset += stages * p.stage_bytes;
      filled += stages * 2 * hopper::kBarrierBytes;
      if ((left -= stages) > 0) return;
      left = p.plan.stages;
      offset = 0;
      filled -= left * 2 * hopper::kBarrierBytes;
      parity ^= 1;
    }
  };

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ static void run(const Params<Weights>& p, const Extra& extra, uint8_t* shared) {
    const Block<Weights, kTokens> block(p, shared);
    const uint32_t memory =
        shared_address(shared) + -shared_address(shared) % hopper::kSwizzleAlignment;
    if (block.warp == p.plan.teams * p.plan.team_warps) {
      load(p, block, extra.activations, memory);
      const OutputQuad<T> first_quad = block.first_quad();
      sync_block();
      sync_block();
      return block.store(first_quad);
    }
    sync_block();  // The loading warp goes first, and makes the barriers.
    const int record = block.place * p.stage_steps + block.team;
    const typename Weights::Reader reader(
        p.layout, memory + p.stage_steps * kTokenBytes + record * p.layout.step_bytes);
    Products products(memory + block.team * kTokenBytes);
    wait_for_previous_launch();
    const OutputQuad<T> first_quad = block.first_quad();
    Stage stage(p, memory);
    // Only the last stage can lack a team's steps, and nothing waits for that one to be drained.
#pragma unroll 1
    for (int left = p.steps - block.first_step() - block.team; left > 0; left -= p.stride) {
      hopper::wait(stage.filled, stage.parity);
#pragma unroll 1
      for (int step = 0; step < min(left, p.stage_steps); step += p.plan.teams) {
        Fragments fragments[] = {reader.load(stage.offset + step * p.layout.step_bytes)};
        products.add(fragments, stage.offset + step * kTokenBytes);
      }
      __syncwarp();
      if (lane() < kArrivals) hopper::arrive(stage.drained());
      stage.advance(p);
    }
    sync_block();
    block.share(products.sums);
    sync_block();
    block.store(first_quad);
  }

  // Unlike __syncthreads, this may be reached in different branches.
  __device__ static void sync_block() { asm volatile("barrier.sync 1;" ::: "memory"); }

  // A lane copies each tile's records. Each copy takes some 100 cycles to issue, so a stage must
  // be long enough for few of them.
  __device__ static void load(const Params<Weights>& p, const Block<Weights, kTokens>& block,
                              const CUtensorMap& activations, uint32_t memory) {
    if (lane() < p.plan.stages) {
      Stage stage(p, memory);
      stage.advance(p, lane());
      hopper::init_barrier(stage.filled, 1);
      hopper::init_barrier(stage.drained(), block.warp * kArrivals);
      hopper::publish_shared_writes();
    }
    __syncwarp();
    const auto tile = block.tile(lane());
    const uint8_t* records =
        pointer<uint8_t>(tile.weight.data) + tile.index * tile.weight.pitch_bytes;
    const uint32_t own = memory + p.stage_steps * (kTokenBytes + lane() * p.layout.step_bytes);
    const uint64_t policy =
        gridDim.z == 1 ? hopper::evict_first_policy() : hopper::evict_normal_policy();
    const auto load_weights = [&](int step, const Stage& stage) {
      const int bytes = min(p.stage_steps, p.steps - step) * p.layout.step_bytes;
      if (lane() == 0)
        hopper::arrive_expecting(stage.filled, p.block_tiles * bytes + p.stage_steps * kTokenBytes);
      __syncwarp();
      if (lane() < p.block_tiles) {
        hopper::load_bytes(own + stage.offset, records + int64_t{step} * p.layout.step_bytes, bytes,
                           stage.filled, policy);
      }
    };

    // Ask for some weights while the last kernel still runs, and for the rest when it ends.
    Stage stage(p, memory), early_stage = stage;
    const int early_end = min(p.steps, block.first_step() + p.plan.early_stages * p.stride);
    for (int step = block.first_step(); step < early_end; step += p.stride, early_stage.advance(p))
      load_weights(step, early_stage);
    if (lane() == 0) hopper::prefetch_map(activations);
    sync_block();
    wait_for_previous_launch();
    for (int step = block.first_step(); step < p.steps; step += p.stride, stage.advance(p)) {
      hopper::wait(stage.drained(), stage.parity ^ 1);  // This passes at once in the first round.
      if (step >= early_end) load_weights(step, stage);
      if (lane() == 0) {
        hopper::load_k_tiles(memory + stage.offset, activations, block.first_token(),
                             step * kStepKTiles, stage.filled);
      }
    }
    // Memory is about to fall idle, so let the next kernel begin to ask for its data.
    release_next_launch();
  }
#else
  __device__ static void run(const Params<Weights>&, const Extra&, uint8_t*) { __trap(); }
#endif
};

}  // namespace mtp::registers
