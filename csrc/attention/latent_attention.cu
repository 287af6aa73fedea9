// Latent attention of a few new tokens over a paged cache. All heads share the cached latents,
// which are both keys and values, so a chunk of them goes through shared memory once.
//
// A team of four warps has a tile of 16 queries. Each warp holds a quarter of every query and of
// every result in its registers, and the team adds up its partial scores.
#include "attention/block_table.cuh"
#include "attention/merge.cuh"
#include "attention/tree_row.cuh"
#include "common/async_copy.cuh"
#include "common/mma.cuh"

namespace mtp {
namespace {

// The first five are mirrored in mtp_ops/ops/attention/latent_attention.py.
constexpr int kRank = 512, kRotated = 64;
constexpr int kTileRows = 16;
constexpr int kChunkKeys = kWarpSize;
constexpr int kMaxTeams = 3;
constexpr int kTeamWarps = 4, kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kRowLanes = 4;  // lanes that share a row of a tile
constexpr int kSlice = 16;    // An instruction adds up so many products.
constexpr int kWarpRank = kRank / kTeamWarps, kRankSlices = kWarpRank / kSlice;
static_assert(kRotated == kTeamWarps * kSlice);
constexpr int kKeyTiles = kChunkKeys / 8;
constexpr int kValueBytes = 2;
// With the padding, one vector from each of eight keys covers all banks.
constexpr int kKeyBytes = (kRank + kRotated) * kValueBytes + kVectorBytes;
constexpr int kStageBytes = kChunkKeys * kKeyBytes;

using TeamScores = float4[kTeamWarps][kKeyTiles][kWarpSize];

struct LatentParams {
  LatentAttention attention;
  TreeMask tree;
  Partials partials;
  Table table;
  int row_blocks;
};

// Copies chunks of one request's keys to shared memory. Each lane looks one key up.
template <typename T>
class ChunkLoader {
 public:
  __device__ ChunkLoader(const LatentParams& p, int64_t request) : p_(p), request_(request) {}

  __device__ void look_up(int first) {
    position_ = first + lane();
    cell_ = Cell(p_.table, request_, position_);
  }

  // Keys past `last` become zeros, since their entries may hold NaN.
  __device__ void copy(uint32_t stage, int last) const {
    const LatentAttention& a = p_.attention;
    const int own = cell_.entry(p_.table, position_);
    const int present = last + 1 - (position_ - lane()), at = lane() * kVectorSize<T>;
#pragma unroll 1
    for (int key = threadIdx.x / kWarpSize; key < kChunkKeys; key += blockDim.x / kWarpSize) {
      const int entry = __shfl_sync(kFullWarp, own, key);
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

 private:
  const LatentParams& p_;
  const int64_t request_;
  int position_;
  Cell cell_;
};

// A warp keeps a running softmax. A lane holds two rows, which are 8 apart.
template <typename T>
struct WarpAttention {
  const int quarter;
  uint32_t queries[kRankSlices + 1][4];
  float sums[2 * kRankSlices][4] = {};
  float tops[2] = {-INFINITY, -INFINITY};
  float masses[2] = {};

  __device__ static int pair() { return lane() % kRowLanes * 2; }

  __device__ void load_query(const LatentAttention& a, int64_t request, int token, int head,
                             int half) {
    const auto words = [&](const LatentParts& parts, int column) {
      const Heads& query = parts.query;
      return reinterpret_cast<const uint32_t*>(
          pointer<T>(query.data) + request * parts.request_stride + token * query.token_stride +
          head * query.head_stride + column + pair());
    };
#pragma unroll
    for (int slice = 0; slice <= kRankSlices; ++slice) {
      const uint32_t* from = slice < kRankSlices
                                 ? words(a.latent, quarter * kWarpRank + slice * kSlice)
                                 : words(a.rotated, quarter * kSlice);
      queries[slice][half] = from[0];
      queries[slice][half + 2] = from[kRowLanes];
    }
  }

  __device__ void score(uint32_t stage, float (&scores)[kKeyTiles][4]) const {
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
        mma_16x8x16<T>(scores[tile], queries[slice], keys[0], keys[1]);
        mma_16x8x16<T>(scores[tile + 1], queries[slice], keys[2], keys[3]);
      }
    }
  }

  // All four warps add in the same order, and so get the same weights.
  __device__ void add_team_scores(TeamScores& shared, int team,
                                  float (&scores)[kKeyTiles][4]) const {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const float* own = scores[tile];
      shared[quarter][tile][lane()] = {own[0], own[1], own[2], own[3]};
    }
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kTeamThreads) : "memory");
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      float* own = scores[tile];
      own[0] = own[1] = own[2] = own[3] = 0.0f;
#pragma unroll
      for (int warp = 0; warp < kTeamWarps; ++warp) {
        const float4 part = shared[warp][tile][lane()];
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      }
    }
  }

  // Turns a row's scores into weights, and rescales what has been summed to the new top score.
  __device__ void weigh(const float (&scores)[kKeyTiles][4], int half, uint32_t shown, float scale,
                        uint32_t (&weights)[kKeyTiles / 2][4]) {
    float held[kKeyTiles][2];
    float top = tops[half];
    shown >>= pair();
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      const bool is_shown = shown >> (i / 2 * 8 + i % 2) & 1;
      held[i / 2][i % 2] = is_shown ? scores[i / 2][half * 2 + i % 2] * scale : -INFINITY;
      top = max(top, held[i / 2][i % 2]);
    }
    top = warp_max<kRowLanes>(top);
    const float fade = fast_exp2(tops[half] - finite_or_zero(top));
    tops[half] = top;
    masses[half] *= fade;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Pack<T, 2> rounded;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float weight = fast_exp2(held[tile][i] - finite_or_zero(top));
        masses[half] += weight;
        rounded.set(i, static_cast<T>(weight));
      }
      weights[tile / 2][tile % 2 * 2 + half] = rounded.words[0];
    }
    if (__all_sync(kFullWarp, fade == 1.0f)) return;
#pragma unroll
    for (auto& tile : sums) tile[half * 2] *= fade, tile[half * 2 + 1] *= fade;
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
        mma_16x8x16<T>(sums[2 * slice], weights[keys], values[0], values[1]);
        mma_16x8x16<T>(sums[2 * slice + 1], weights[keys], values[2], values[3]);
      }
    }
  }

  // A row that saw no key gives zeros.
  __device__ void store(const Partials& partials, int64_t row, int half, float mass) const {
    const int64_t partial = row * partials.splits + blockIdx.y;
    const int64_t first = partial * kRank + quarter * kWarpRank + pair();
    if (partials.splits > 1 && quarter == 0 && pair() == 0)
      partials.stats[partial] = {tops[half], mass};
    if (partials.splits > 1 && mass == 0.0f) return;
    const float inverse_mass = mass == 0.0f ? 0.0f : 1.0f / mass;
#pragma unroll
    for (int tile = 0; tile < 2 * kRankSlices; ++tile) {
      const float* own = sums[tile] + half * 2;
      if (partials.splits > 1) {
        *reinterpret_cast<float2*>(partials.sums + first + tile * 8) = {own[0], own[1]};
        continue;
      }
      Pack<T, 2> result;
      result.set(0, static_cast<T>(own[0] * inverse_mass));
      result.set(1, static_cast<T>(own[1] * inverse_mass));
      *reinterpret_cast<Pack<T, 2>*>(pointer<T>(partials.output) + first + tile * 8) = result;
    }
  }
};

// There is a block for some tiles of a request (x), and for each split (y). The splits take the
// chunks in turn, so the work follows the lengths that are in use.
template <typename T, bool kTree>
__global__ void __launch_bounds__(kMaxTeams* kTeamThreads, 1)
    latent_attention_kernel(const __grid_constant__ LatentParams p) {
  extern __shared__ __align__(kVectorBytes) uint8_t memory[];
  const LatentAttention& a = p.attention;
  const int64_t request = blockIdx.x / p.row_blocks;
  const int team = threadIdx.x / kTeamThreads, tokens = a.positions.columns;
  const int tile = blockIdx.x % p.row_blocks * (blockDim.x / kTeamThreads) + team;
  const auto row_of = [&](int half) { return tile * kTileRows + lane() / kRowLanes + half * 8; };
  const auto length_of = [&](int token) {
    const int64_t position = read(a.positions, request, token);
    return within(position, a.max_length) ? static_cast<int>(position) + 1 : 0;
  };
  const int step = gridDim.y * kChunkKeys;
  int first = blockIdx.y * kChunkKeys;
  wait_for_previous_launch();
  release_next_launch();

  // A row past the last token repeats that one.
  ChunkLoader<T> loader(p, request);
  loader.look_up(first);
  WarpAttention<T> state{static_cast<int>(threadIdx.x / kWarpSize % kTeamWarps)};
  const auto token_of = [&](int half) { return min(row_of(half) / a.heads, tokens - 1); };
#pragma unroll
  for (int half = 0; half < 2; ++half)
    state.load_query(a, request, token_of(half), row_of(half) % a.heads, half);
  int longest = 0;
  for (int token = lane(); token < tokens; token += kWarpSize)
    longest = max(longest, length_of(token));
  const int last = __reduce_max_sync(kFullWarp, longest) - 1;
  const uint32_t stages = shared_address(memory);
  if (first <= last) loader.copy(stages, last);
  loader.look_up(first + step);
  const int lengths[2] = {length_of(token_of(0)), length_of(token_of(1))};
  // There are no registers to keep a tree's rows in, so each chunk looks them up again.
  const auto shown_to = [&](int half) {
    // The shift stops at 32, and leaves that many ones.
    const uint32_t earlier = __funnelshift_lc(~0u, 0, max(lengths[half] - first, 0));
    if (!kTree) return earlier;
    TreeRow row(p.tree, request, token_of(half));
    row.load(first, p.tree.words);
    return earlier & row.shown_from(first, p.tree.words);
  };

  auto& team_scores = reinterpret_cast<TeamScores*>(memory + 2 * kStageBytes)[team];
  for (int stage = 0; first <= last; first += step, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (first + step <= last) {
      loader.copy(stages + (stage ^ 1) * kStageBytes, last);
      loader.look_up(first + 2 * step);
    }
    if (tile * kTileRows >= tokens * a.heads) continue;  // Such a team only helps to copy.
    const uint32_t shown[2] = {shown_to(0), shown_to(1)};
    float scores[kKeyTiles][4] = {};
    uint32_t weights[kKeyTiles / 2][4];
    state.score(stages + stage * kStageBytes, scores);
    state.add_team_scores(team_scores, team, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      state.weigh(scores, half, shown[half], a.scale * kLog2E, weights);
    state.accumulate(stages + stage * kStageBytes, weights);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float mass = warp_sum<kRowLanes>(state.masses[half]);
    if (row_of(half) < tokens * a.heads)
      state.store(p.partials, request * tokens * a.heads + row_of(half), half, mass);
  }
}

}  // namespace

void latent_attention(const CudaStream& stream, DType dtype, const LatentAttention& attention,
                      const TreeMask& tree, int teams, int splits, Address scratch) {
  const uint32_t block_size = attention.block_size;
  require(cuda::std::has_single_bit(block_size) && teams <= kMaxTeams && splits <= kMaxMergedSplits,
          "latent_attention takes blocks whose size is a power of two, 3 teams and 64 splits");
  const int64_t requests = attention.positions.rows;
  const int rows = attention.positions.columns * attention.heads;
  const LatentParams params{
      attention, tree, partials_in(scratch, requests * rows, splits, kRank, attention.output),
      table_of(attention.table, block_size, attention.entries, attention.max_length),
      ceil_div(rows, teams * kTileRows)};
  const int shared_bytes = 2 * kStageBytes + teams * sizeof(TeamScores);
  dispatch_16_bits(dtype, [&](auto element) {
    using T = decltype(element);
    launch(stream, {dim3(requests * params.row_blocks, splits), teams * kTeamThreads, shared_bytes},
           tree.bits ? latent_attention_kernel<T, true> : latent_attention_kernel<T, false>,
           params);
    if (splits > 1) launch_merge<T>(stream, params.partials);
  });
}

}  // namespace mtp
