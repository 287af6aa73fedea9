// Attention of a few new tokens over a KV cache. The query heads that share a KV head are the rows
// of one tensor-core tile, so K and V are read once. They go from memory straight into the
// registers that mma wants: a dot product does not mind the order of its terms, so each lane takes
// whichever 16 bytes are adjacent.
#include "attention/block_table.cuh"
#include "attention/merge.cuh"
#include "attention/tree_row.cuh"
#include "common/mma.cuh"

namespace mtp {
namespace {

// The first three are mirrored in mtp_ops/ops/attention/cached_attention.py.
constexpr int kTileRows = 16;
constexpr int kWarps = 4;
constexpr int kChunkKeys = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResidentBlocks = 2;
constexpr int kRowLanes = 4;  // lanes that share a row of a tile
constexpr int kRun = 8;       // 16-bit values in one load
// A warp has registers for this much of a head. Two or four warps share a wider one.
constexpr int kMaxWarpDim = 128;
static_assert(kThreadParts == kWarps);

struct AttentionParams {
  Attention attention;
  int group;  // query heads for each KV head
  int row_tiles;
  Partials partials;
  TreeMask tree;
  Table table;

  __device__ int64_t query_row(int64_t request, int token, int head) const {
    return (request * attention.positions.columns + token) * attention.query_heads + head;
  }
};

// A block's rows are some tokens of one request, by the query heads of one KV head.
struct Tile {
  int64_t request;
  int kv_head;
  int first_row;

  __device__ explicit Tile(const AttentionParams& p)
      : request(blockIdx.x / p.row_tiles / p.attention.kv_heads),
        kv_head(blockIdx.x / p.row_tiles % p.attention.kv_heads),
        first_row(blockIdx.x % p.row_tiles * kTileRows) {}

  __device__ int token(const AttentionParams& p, int row) const {
    return (first_row + row) / p.group;
  }
  __device__ int head(const AttentionParams& p, int row) const {
    return kv_head * p.group + (first_row + row) % p.group;
  }
};

// These entries hold a chunk of keys. Past `last`, that one is read again: later entries may hold
// NaN, or lie outside the cache.
struct Chunk {
  int first;
  int last;

  __device__ int entry(int key) const { return min(first + key, last); }
};

// Returns how many positions a request has. Any of its cells can tell.
__device__ int room_of(const AttentionParams& p, const Cell& cell) {
  const Attention& a = p.attention;
  const int after_start = cell.high < 0 ? 0 : a.entries - cell.start(p.table);
  return min(a.max_length, a.block_size ? a.max_length : after_start);
}

// Chunks are aligned and no larger than a block, so a chunk's entries are adjacent.
__device__ Chunk chunk_at(const AttentionParams& p, const Cell& cell, int position,
                          int last_position) {
  const int first = cell.entry(p.table, position);
  return {first, min(first + (last_position - position), p.table.last_entry)};
}

// A warp keeps a running softmax over the chunks of keys that it is given. A lane holds two rows.
template <typename T, int kDim>
struct WarpAttention {
  static constexpr int kKeyLoads = kDim / (kRowLanes * kRun);
  static constexpr int kValueLoads = kDim / (kWarpSize / kRowLanes * kRun);

  uint4 queries[2][kKeyLoads] = {};
  uint4 keys[2][kKeyLoads];
  uint4 values[4][kValueLoads];
  float sums[kValueLoads][kRun][4] = {};
  float tops[2] = {-INFINITY, -INFINITY};
  float masses[2] = {};
  int lengths[2] = {};

  __device__ static int row(int half) { return lane() / kRowLanes + half * 8; }
  // A lane holds the weights of four keys in a chunk.
  __device__ static int held_key(int i) { return lane() % kRowLanes * 2 + i % 2 + i / 2 * 8; }

  __device__ static void load_runs(const T* source, uint4 (&runs)[kKeyLoads]) {
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) {
      runs[i] = reinterpret_cast<const uint4*>(source)[i * kRowLanes + lane() % kRowLanes];
    }
  }

  __device__ void load_keys(const T* head, int64_t stride, const Chunk& chunk) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_runs(head + chunk.entry(row(half)) * stride, keys[half]);
  }

  __device__ void load_values(const T* head, int64_t stride, const Chunk& chunk) {
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const auto* runs = reinterpret_cast<const uint4*>(head + chunk.entry(held_key(key)) * stride);
#pragma unroll
      for (int i = 0; i < kValueLoads; ++i)
        values[key][i] = runs[i * kWarpSize / kRowLanes + lane() / kRowLanes];
    }
  }

  __device__ void score(float (&scores)[2][4]) const {
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) {
      const uint4 &upper = queries[0][i], &lower = queries[1][i];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& key = keys[half][i];
        mma_16x8x16<T>(scores[half], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        mma_16x8x16<T>(scores[half], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
    }
  }

  // Turns the scores into weights, and rescales what has been summed to the new top score.
  __device__ void weigh(float (&scores)[2][4], int first, const uint32_t (&shown)[2], float scale,
                        uint32_t (&weights)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float held[4];
      float top = tops[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float score = scores[i / 2][half * 2 + i % 2] * scale;
        const bool hidden = ~shown[half] >> held_key(i) & 1;
        held[i] = first + held_key(i) < lengths[half] && !hidden ? score : -INFINITY;
        top = max(top, held[i]);
      }
      top = warp_max<kRowLanes>(top);
      const float fade = fast_exp2(tops[half] - finite_or_zero(top));
      tops[half] = top;
      masses[half] *= fade;
      Pack<T, 4> rounded;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight = fast_exp2(held[i] - finite_or_zero(top));
        masses[half] += weight;
        rounded.set(i, static_cast<T>(weight));
      }
      weights[half] = rounded.words[0];
      weights[half + 2] = rounded.words[1];
#pragma unroll
      for (auto& load : sums) {
#pragma unroll
        for (auto& tile : load) tile[half * 2] *= fade, tile[half * 2 + 1] *= fade;
      }
    }
  }

  __device__ void accumulate(const uint32_t (&weights)[4]) {
    constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
#pragma unroll
    for (int i = 0; i < kValueLoads; ++i) {
#pragma unroll
      for (int element = 0; element < kRun; ++element) {
        const auto word = [&](int key) {
          const uint4& run = values[key][i];
          const uint32_t words[] = {run.x, run.y, run.z, run.w};
          return words[element / 2];
        };
        const uint32_t halves = element % 2 ? kHighHalves : kLowHalves;
        mma_16x8x16<T>(sums[i][element], weights, __byte_perm(word(0), word(1), halves),
                       __byte_perm(word(2), word(3), halves));
      }
    }
  }

  // mma's column n of a tile was the run that starts at dimension 8 n.
  __device__ void store_row(int half, float* destination) const {
#pragma unroll
    for (int i = 0; i < kValueLoads; ++i) {
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        Pack<float, kRun> run;
#pragma unroll
        for (int element = 0; element < kRun; ++element)
          run.set(element, sums[i][element][half * 2 + column]);
        reinterpret_cast<Pack<float, kRun>*>(destination)[i * 8 + lane() % kRowLanes * 2 + column] =
            run;
      }
    }
  }
};

// Each warp of a team has scored its part of the head, and all get the same sums. The buffers
// alternate, so a warp that is a chunk ahead does not overwrite what another has yet to read.
template <int kTeamWarps>
__device__ void add_team_scores(float (&scores)[2][4], int buffer) {
  __shared__ float4 exchanged[2][kWarps][2][kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* own = scores[half];
    exchanged[buffer][warp][half][lane()] = {own[0], own[1], own[2], own[3]};
  }
  // Two teams may have different numbers of chunks, so each has its own barrier.
  static_assert(kWarps == 4);
  if constexpr (kTeamWarps == kWarps) {
    __syncthreads();
  } else if (warp < 2) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
  } else {
    asm volatile("bar.sync 2, 64;" ::: "memory");
  }
  // Every warp adds the same two pairs, and an addition does not mind the order of its operands.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto of = [&](int other) { return exchanged[buffer][warp ^ other][half][lane()]; };
    float* own = scores[half];
    const float4 partner = of(1);
    own[0] += partner.x, own[1] += partner.y, own[2] += partner.z, own[3] += partner.w;
    if constexpr (kTeamWarps == kWarps) {
      const float4 a = of(2), b = of(3);
      own[0] += a.x + b.x, own[1] += a.y + b.y, own[2] += a.z + b.z, own[3] += a.w + b.w;
    }
  }
}

// There is a block for each tile (x) and split (y). The teams of all splits take the chunks in
// turn, so the work follows the lengths that are in use. A team is the warps that share a head.
template <typename T, int kDim, bool kTree>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  constexpr int kWarpDim = kDim < kMaxWarpDim ? kDim : kMaxWarpDim;
  constexpr int kTeamWarps = kDim / kWarpDim, kTeams = kWarps / kTeamWarps;
  using Warp = WarpAttention<T, kWarpDim>;
  __shared__ __align__(16) float warp_sums[kWarps][kTileRows][kWarpDim + kQuad];
  __shared__ float2 warp_stats[kWarps][kTileRows];
  const Attention& a = p.attention;
  const Tile tile(p);
  const int warp = threadIdx.x / kWarpSize;
  const int first_dim = warp % kTeamWarps * kWarpDim;
  wait_for_previous_launch();
  release_next_launch();

  // Load the queries, and find how many keys each may see. A row past the last token repeats that
  // one, so that no branch keeps these loads from being in flight together.
  Warp state;
  int first = (blockIdx.y * kTeams + warp / kTeamWarps) * kChunkKeys;
  Cell cell(p.table, tile.request, first);
  int tokens[2];
  int64_t positions[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    tokens[half] = min(tile.token(p, Warp::row(half)), static_cast<int>(a.positions.columns) - 1);
    Warp::load_runs(pointer<T>(a.query.data) + tile.request * a.request_stride +
                        tokens[half] * a.query.token_stride +
                        tile.head(p, Warp::row(half)) * a.query.head_stride + first_dim,
                    state.queries[half]);
    positions[half] = read(a.positions, tile.request, tokens[half]);
  }
  const auto tree_row = [&](int token) {
    return kTree ? TreeRow(p.tree, tile.request, token) : TreeRow();
  };
  TreeRow tree[2] = {tree_row(tokens[0]), tree_row(tokens[1])};
  const int room = room_of(p, cell);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    state.lengths[half] = within(positions[half], room) ? positions[half] + 1 : 0;
  const int last = __reduce_max_sync(kFullWarp, max(state.lengths[0], state.lengths[1])) - 1;

  // Each chunk's loads are issued as soon as their registers are free. Its mask and the next
  // chunk's cell come with its values, so that neither adds a wait.
  const T* keys = pointer<T>(a.keys.data) + tile.kv_head * a.keys.head_stride + first_dim;
  const T* values = pointer<T>(a.values.data) + tile.kv_head * a.values.head_stride + first_dim;
  const int step = p.partials.splits * kTeams * kChunkKeys;
  Chunk chunk;
  const auto load_keys = [&](int position) {
    chunk = chunk_at(p, cell, position, last);
    state.load_keys(keys, a.keys.token_stride, chunk);
  };
  const auto load_the_rest = [&](int position) {
    state.load_values(values, a.values.token_stride, chunk);
    __syncwarp();  // Otherwise the compiler puts the small loads, and their arithmetic, first.
    if constexpr (kTree) {
      for (TreeRow& row : tree) row.load(position, p.tree.words);
    }
    cell = Cell(p.table, tile.request, position + step);
  };
  if (first <= last) {
    load_keys(first);
    load_the_rest(first);
  }
  for (int buffer = 0; first <= last; first += step, buffer ^= 1) {
    float scores[2][4] = {};
    uint32_t weights[4];
    const uint32_t shown[2] = {kTree ? tree[0].shown_from(first, p.tree.words) : ~0u,
                               kTree ? tree[1].shown_from(first, p.tree.words) : ~0u};
    state.score(scores);
    if (first + step <= last) load_keys(first + step);
    if constexpr (kTeamWarps > 1) add_team_scores<kTeamWarps>(scores, buffer);
    state.weigh(scores, first, shown, a.scale * kLog2E, weights);
    state.accumulate(weights);
    if (first + step <= last) load_the_rest(first + step);
  }

  // Merge the teams, with some adjacent threads for each row. Parts beyond them weigh nothing.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    state.store_row(half, warp_sums[warp][Warp::row(half)]);
    const float mass = warp_sum<kRowLanes>(state.masses[half]);
    if (lane() % kRowLanes == 0) warp_stats[warp][Warp::row(half)] = {state.tops[half], mass};
  }
  __syncthreads();
  constexpr int kRowThreads = kThreads / kTileRows;
  const int row = threadIdx.x / kRowThreads;
  if (tile.token(p, row) >= a.positions.columns) return;
  const int64_t query_row = p.query_row(tile.request, tile.token(p, row), tile.head(p, row));
  const int64_t partial = query_row * p.partials.splits + blockIdx.y;
  float2 stats[kWarps];
#pragma unroll
  for (int w = 0; w < kTeams; ++w) stats[w] = warp_stats[w * kTeamWarps][row];
#pragma unroll
  for (int w = kTeams; w < kWarps; ++w) stats[w] = {-INFINITY, 0.0f};
  const Merge<1> merge(stats);
#pragma unroll
  for (int pass = 0; pass < kDim; pass += kRowThreads * kQuad) {
    const int dim = pass + threadIdx.x % kRowThreads * kQuad;
    const int member = kTeamWarps > 1 ? pass / kWarpDim : 0;
    Quad parts[kWarps] = {};
#pragma unroll
    for (int w = 0; w < kTeams; ++w) {
      parts[w] = *reinterpret_cast<const Quad*>(
          &warp_sums[w * kTeamWarps + member][row][dim - member * kWarpDim]);
    }
    const Quad sums = merge.sum(parts);
    if (p.partials.splits == 1) {
      merge.store_result(sums, pointer<T>(a.output) + query_row * kDim + dim);
    } else {
      *reinterpret_cast<Quad*>(p.partials.sums + partial * kDim + dim) = sums;
    }
  }
  if (p.partials.splits > 1 && threadIdx.x % kRowThreads == 0)
    p.partials.stats[partial] = {merge.top, merge.mass};
}

template <typename T, bool kTree>
auto kernel_for(int dim) {
  if (dim == 512) return attention_kernel<T, 512, kTree>;
  if (dim == 256) return attention_kernel<T, 256, kTree>;
  return dim == 64 ? attention_kernel<T, 64, kTree> : attention_kernel<T, 128, kTree>;
}

}  // namespace

void cached_attention(const CudaStream& stream, DType dtype, const Attention& attention,
                      const TreeMask& tree, int splits, Address scratch) {
  const int dim = attention.dim;
  require((dim == 64 || dim == 128 || dim == 256 || dim == 512) && splits <= kMaxMergedSplits,
          "cached_attention takes heads of 64, 128, 256 or 512 values, and at most 64 splits");
  const uint32_t block_size = attention.block_size;
  require(!block_size || (cuda::std::has_single_bit(block_size) && block_size >= kChunkKeys),
          "cached_attention takes blocks whose size is a power of two, from 16");
  const int group = attention.query_heads / attention.kv_heads;
  const int row_tiles = ceil_div<int64_t>(attention.positions.columns * group, kTileRows);
  const int64_t rows =
      attention.positions.rows * attention.positions.columns * attention.query_heads;
  const Partials partials = partials_in(scratch, rows, splits, dim, attention.output);
  const Table table =
      table_of(attention.places, attention.block_size, attention.entries, attention.max_length);
  const AttentionParams params{attention, group, row_tiles, partials, tree, table};
  const dim3 grid(attention.positions.rows * attention.kv_heads * row_tiles, splits);
  dispatch_16_bits(dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = tree.bits ? kernel_for<T, true>(dim) : kernel_for<T, false>(dim);
    launch(stream, {grid, kThreads}, kernel, params);
    if (splits > 1) launch_merge<T>(stream, params.partials);
  });
}

}  // namespace mtp
