// Latent attention with only sm_80's instructions. Its small tiles also suit little work on Hopper.
//
// A team of four warps has a tile of 16 rows. Each warp holds a quarter of every query and of
// every result in its registers, and the team adds up its partial scores.
#include "attention/latent/latent.cuh"

namespace mtp {
namespace latent {
namespace {

// The first two are mirrored in mtp_ops/ops/attention/latent_attention.py.
constexpr int kChunkKeys = kWarpSize;
constexpr int kMaxTeams = 3;
constexpr int kTeamWarps = 4, kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kWarpRank = kRank / kTeamWarps, kRankSlices = kWarpRank / kSlice;
static_assert(kRotated == kTeamWarps * kSlice);
constexpr int kKeyTiles = kChunkKeys / 8;
// With the padding, one vector from each of eight keys covers all banks.
constexpr int kKeyBytes = (kRank + kRotated) * kValueBytes + kVectorBytes;
constexpr int kStageBytes = kChunkKeys * kKeyBytes;

using Scores = float[kKeyTiles * 4];
using TeamScores = float4[kTeamWarps][kKeyTiles][kWarpSize];

// Each lane has the entry of one key. Those from `present` on become zeros, since they may be NaN.
template <typename T>
__device__ void copy_chunk(const LatentAttention& a, uint32_t stage, int own_entry, int present) {
  const int at = lane() * kVectorSize<T>;
#pragma unroll 1
  for (int key = threadIdx.x / kWarpSize; key < kChunkKeys; key += blockDim.x / kWarpSize) {
    const int entry = __shfl_sync(kFullWarp, own_entry, key);
    const uint32_t to = stage + key * kKeyBytes + lane() * kVectorBytes;
    const auto copy_run = [&](const Heads& keys, int from_column, int to_column) {
      const T* from = pointer<T>(keys.data) + entry * keys.token_stride + from_column + at;
      copy_or_clear_async(to + to_column * kValueBytes, from, key < present);
    };
    copy_run(a.latent.keys, 0, 0);
    copy_run(a.latent.keys, kRank / 2, kRank / 2);
    if (at < kRotated) copy_run(a.rotated.keys, 0, kRank);
  }
  commit_copies();
}

template <typename T>
struct WarpProducts {
  const int quarter;
  uint32_t queries[kRankSlices + 1][4];
  float sums[kWarpRank / 2] = {};

  __device__ void load_query(const Params& p, int row, int half) {
    const T* latent = p.query<T>(p.attention.latent, row) + quarter * kWarpRank;
    const T* rotated = p.query<T>(p.attention.rotated, row) + quarter * kSlice;
#pragma unroll
    for (int slice = 0; slice <= kRankSlices; ++slice) {
      const T* from = slice < kRankSlices ? latent + slice * kSlice : rotated;
      const auto* words = reinterpret_cast<const uint32_t*>(from + first_column());
      queries[slice][half] = words[0];
      queries[slice][half + 2] = words[kRowLanes];
    }
  }

  __device__ void score(uint32_t stage, Scores& scores) const {
    const uint32_t own =
        stage + (lane() / 16 * 8 + lane() % 8) * kKeyBytes + lane() / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int slice = 0; slice <= kRankSlices; ++slice) {
      const int column =
          slice < kRankSlices ? quarter * kWarpRank + slice * kSlice : kRank + quarter * kSlice;
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile += 2) {
        uint32_t keys[4];
        load_fragments(keys, own + tile * 8 * kKeyBytes + column * kValueBytes);
        mma_16x8x16<T>(scores + tile * 4, queries[slice], keys[0], keys[1]);
        mma_16x8x16<T>(scores + tile * 4 + 4, queries[slice], keys[2], keys[3]);
      }
    }
  }

  // All four warps add in the same order, and so get the same weights.
  __device__ void add_team_scores(TeamScores& shared, int team, Scores& scores) const {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const float* own = scores + tile * 4;
      shared[quarter][tile][lane()] = {own[0], own[1], own[2], own[3]};
    }
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kTeamThreads) : "memory");
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      float* own = scores + tile * 4;
      own[0] = own[1] = own[2] = own[3] = 0.0f;
#pragma unroll
      for (int warp = 0; warp < kTeamWarps; ++warp) {
        const float4 part = shared[warp][tile][lane()];
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      }
    }
  }

  __device__ void accumulate(uint32_t stage, const uint32_t (&weights)[kKeyTiles / 2][4]) {
    const uint32_t own = stage + lane() % kSlice * kKeyBytes + lane() / kSlice * kVectorBytes +
                         quarter * kWarpRank * kValueBytes;
#pragma unroll
    for (int keys = 0; keys < kKeyTiles / 2; ++keys) {
#pragma unroll
      for (int slice = 0; slice < kRankSlices; ++slice) {
        uint32_t values[4];
        load_transposed_fragments(values, own + kSlice * (keys * kKeyBytes + slice * kValueBytes));
        mma_16x8x16<T>(sums + slice * 8, weights[keys], values[0], values[1]);
        mma_16x8x16<T>(sums + slice * 8 + 4, weights[keys], values[2], values[3]);
      }
    }
  }
};

template <typename T, bool kTree>
__global__ void __launch_bounds__(kMaxTeams* kTeamThreads, 1)
    portable_latent_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(kVectorBytes) uint8_t memory[];
  const uint32_t stages = shared_address(memory);
  const int team = threadIdx.x / kTeamThreads;
  const int tile = blockIdx.x % p.row_blocks * (blockDim.x / kTeamThreads) + team;
  const int step = gridDim.y * kChunkKeys;
  int first = blockIdx.y * kChunkKeys;
  wait_for_previous_launch();
  release_next_launch();

  // A chunk's cells are loaded a step before its keys.
  Cell cell(p.table, p.request(), first + lane());
  WarpProducts<T> products{static_cast<int>(threadIdx.x / kWarpSize % kTeamWarps)};
#pragma unroll
  for (int half = 0; half < 2; ++half)
    products.load_query(p, tile * kTileRows + lane() / kRowLanes + half * 8, half);
  const int last = p.last_position();
  const auto load = [&](int start, int stage) {
    if (start > last) return;
    copy_chunk<T>(p.attention, stages + stage * kStageBytes, cell.entry(p.table, start + lane()),
                  last + 1 - start);
    cell = Cell(p.table, p.request(), start + step + lane());
  };
  load(first, 0);
  TileSoftmax<T, kTree> softmax(p, tile);

  auto& team_scores = reinterpret_cast<TeamScores*>(memory + 2 * kStageBytes)[team];
  for (int stage = 0; first <= last; first += step, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    load(first + step, stage ^ 1);
    if (tile * kTileRows >= p.rows()) continue;  // Such a team only helps to copy.
    const uint32_t shown[2][1] = {{softmax.shown(0, first)}, {softmax.shown(1, first)}};
    Scores scores = {};
    uint32_t weights[kKeyTiles / 2][4];
    products.score(stages + stage * kStageBytes, scores);
    products.add_team_scores(team_scores, team, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      fade_row(products.sums, half, softmax.weigh(scores, half, shown[half], weights));
    products.accumulate(stages + stage * kStageBytes, weights);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    softmax.store(products.sums, half, products.quarter * kWarpRank, softmax.stats(half));
}

}  // namespace
}  // namespace latent

void portable_latent_attention(const CudaStream& stream, DType dtype,
                               const LatentAttention& attention, const TreeMask& tree,
                               const LatentPlan& plan) {
  using namespace latent;
  require(plan.tiles <= kMaxTeams, "a portable block of latent attention has at most 3 tiles");
  launch_latent(stream, dtype, attention, tree, plan, plan.tiles * kTeamThreads,
                2 * kStageBytes + plan.tiles * sizeof(TeamScores), [](auto element, bool tree) {
                  using T = decltype(element);
                  return tree ? portable_latent_kernel<T, true> : portable_latent_kernel<T, false>;
                });
}

}  // namespace mtp
