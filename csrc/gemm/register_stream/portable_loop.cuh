// The register stream with only sm_80's instructions, cp.async and mma.sync. Every warp copies its
// own weights, and a team has a pipeline and a barrier of its own.
#pragma once

#include "gemm/register_stream/block.cuh"
#include "gemm/register_stream/row_cursor.cuh"

namespace mtp::registers {

// A team's stage has the tokens' two K-tiles, and then each tile's weights.
template <typename Weights, int kTokens>
struct PortableLoop {
  using T = typename Weights::Element;

  static constexpr int kWarpTiles = kTokens <= 16 ? 1 : 2;
  // A thread then has 96 registers, 128 or 168.
  static constexpr int kMaxThreads = (kTokens <= 16 ? 20 : kTokens == 32 ? 16 : 12) * kWarpSize;
  static constexpr int kMaxTeams = 15;  // Each has a hardware barrier, and the block has one too.
  static constexpr int kMaxStages = 4;
  static constexpr int kMaxTeamSteps = 1;
  static constexpr int kLoadingThreads = 0;
  static constexpr int kTokenBytes = kStepKTiles * kTokens * kKTileBytes;

  struct Extra {
    explicit Extra(const Params<Weights>&) {}
  };

  static int stage_bytes(const Params<Weights>& p) {
    return ceil_div(kTokenBytes + p.block_tiles * p.layout.step_bytes, kKTileBytes) * kKTileBytes;
  }
  static int pipeline_bytes(const Params<Weights>& p) {
    return p.plan.teams * p.plan.stages * p.stage_bytes;
  }

  __device__ static void run(const Params<Weights>& p, const Extra&, uint8_t* shared) {
    const Block<Weights, kTokens> block(p, shared);
    const int first = block.first_step() + block.team, ahead = p.plan.stages - 1;
    const uint32_t memory = shared_address(shared) + block.team * p.plan.stages * p.stage_bytes;
    const uint32_t own = memory + kTokenBytes + block.place * kWarpTiles * p.layout.step_bytes;
    const auto cursor = [&](int i) {
      const auto tile = block.tile(block.place * kWarpTiles + i);
      return typename Weights::Cursor(p.layout, tile.weight, tile.index, first,
                                      own + i * p.layout.step_bytes);
    };
    typename Weights::Cursor weights[] = {cursor(0), cursor(kWarpTiles - 1)};
    const int64_t pitch = p.activations.row_stride * sizeof(T);
    RowCursor<kTokens> activations(p.activations.data + block.first_token() * pitch, pitch,
                                   block.tokens, p.activations.columns, first, memory, block.place);
    const auto copy_weights = [&](uint32_t stage) {
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) weights[i].copy_next(p.layout, p.stride, stage);
    };
    const auto exists = [&](int stage) { return first + stage * p.stride < p.steps; };
    const typename Weights::Reader reader(p.layout, own);
    WarpProducts<T, kTokens, kWarpTiles> products(memory);

    // Ask for some weights while the last kernel still runs, and fill the pipeline when it ends.
    const int early = min(p.plan.early_stages, ahead);
#pragma unroll 1
    for (int stage = 0; stage < early && exists(stage); ++stage)
      copy_weights(stage * p.stage_bytes);
    wait_for_previous_launch();
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) {
      if (exists(stage)) {
        if (stage >= early) copy_weights(stage * p.stage_bytes);
        activations.copy_next(p.stride, stage * p.stage_bytes, p.plan.team_warps);
      }
      commit_copies();
    }
    const OutputQuad<T> first_quad = block.first_quad();

    const uint32_t last_stage = ahead * p.stage_bytes;
    uint32_t stage = 0, free_stage = last_stage;
    for (int left = p.steps - first; left > 0; left -= p.stride) {
      await_step(p.plan, block.team);
      if (left > ahead * p.stride) {
        copy_weights(free_stage);
        activations.copy_next(p.stride, free_stage, p.plan.team_warps);
      } else {
        release_next_launch();  // Memory is about to fall idle, so the next kernel may use it.
      }
      commit_copies();
      Fragments fragments[kWarpTiles];
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i)
        fragments[i] = reader.load(stage + i * p.layout.step_bytes);
      products.add(fragments, stage);
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + p.stage_bytes;
    }
    __syncthreads();
    block.share(products.sums);
    __syncthreads();
    block.store(first_quad);
  }

  // After this the oldest step has arrived, and no warp still reads the one before it.
  __device__ static void await_step(const RegisterPlan& plan, int team) {
    await_oldest_copies(plan.stages);
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "r"(plan.team_warps * kWarpSize) : "memory");
  }
};

}  // namespace mtp::registers
