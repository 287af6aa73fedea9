// Latent attention of a few new tokens over a paged cache. All heads share the cached latents,
// which are both keys and values, so a chunk of them goes through shared memory once. This file
// has what the two kernels share.
//
// There is a block for some rows of a request (x), and for each split (y). A row is one head of a
// token. The splits take the chunks in turn, so the work follows the lengths that are in use.
#pragma once

#include "attention/block_table.cuh"
#include "attention/merge.cuh"
#include "attention/tree_row.cuh"
#include "common/async_copy.cuh"
#include "common/mma.cuh"

namespace mtp::latent {

// The first two are mirrored in mtp_ops/ops/attention/latent_attention.py.
constexpr int kRank = 512, kRotated = 64;
constexpr int kTileRows = 16;  // of a warp
constexpr int kRowLanes = 4;   // lanes that share a row
constexpr int kSlice = 16;     // An instruction adds up so many products.
constexpr int kValueBytes = 2;

struct Params {
  LatentAttention attention;
  TreeMask tree;
  Partials partials;
  Table table;
  int row_blocks;

  __device__ int64_t request() const { return blockIdx.x / row_blocks; }
  __host__ __device__ int rows() const { return attention.positions.columns * attention.heads; }

  // A row past the last token repeats that one.
  __device__ int token_of(int row) const { return min(row, rows() - 1) / attention.heads; }

  template <typename T>
  __device__ const T* query(const LatentParts& parts, int row) const {
    return pointer<T>(parts.query.data) + request() * parts.request_stride +
           token_of(row) * parts.query.token_stride +
           row % attention.heads * parts.query.head_stride;
  }

  __device__ int length_of(int token) const {
    const int64_t position = read(attention.positions, request(), token);
    return within(position, attention.max_length) ? static_cast<int>(position) + 1 : 0;
  }

  // Returns the last position that any of the request's tokens sees. A whole warp calls this.
  __device__ int last_position() const {
    int longest = 0;
    for (int token = lane(); token < attention.positions.columns; token += kWarpSize)
      longest = max(longest, length_of(token));
    return __reduce_max_sync(kFullWarp, longest) - 1;
  }
};

// Of each 8 columns, a lane holds two.
__device__ inline int first_column() { return lane() % kRowLanes * 2; }

// A running softmax for a warp's tile. A lane has two rows (halves), which are 8 apart.
template <typename T, bool kTree>
class TileSoftmax {
 public:
  __device__ TileSoftmax(const Params& p, int tile) : p_(p), tile_(tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) lengths_[half] = p.length_of(p.token_of(row(half)));
  }

  __device__ int row(int half) const { return tile_ * kTileRows + lane() / kRowLanes + half * 8; }

  // Bit i is set if the row sees key `first` + i. There are no registers to keep a tree's rows in.
  __device__ uint32_t shown(int half, int first) const {
    // The shift stops at 32, and leaves that many ones.
    const uint32_t earlier = __funnelshift_lc(~0u, 0, max(lengths_[half] - first, 0));
    if (!kTree) return earlier;
    TreeRow tree(p_.tree, p_.request(), p_.token_of(row(half)));
    tree.load(first, p_.tree.words);
    return earlier & tree.shown_from(first, p_.tree.words);
  }

  // Turns a row's scores into weights, both in the tensor cores' layout. Returns the factor that
  // brings earlier sums to the new top score.
  template <int kWords>
  __device__ float weigh(float (&scores)[16 * kWords], int half, const uint32_t (&shown)[kWords],
                         uint32_t (&weights)[2 * kWords][4]) {
    const float scale = p_.attention.scale * kLog2E;
    float top = tops_[half];
#pragma unroll
    for (int i = 0; i < 8 * kWords; ++i) {
      float& score = scores[i / 2 * 4 + half * 2 + i % 2];
      const bool is_shown = shown[i / 8] >> first_column() >> (i / 2 % 4 * 8 + i % 2) & 1;
      score = is_shown ? score * scale : -INFINITY;
      top = max(top, score);
    }
    top = warp_max<kRowLanes>(top);
    const float fade = fast_exp2(tops_[half] - finite_or_zero(top));
    tops_[half] = top;
    masses_[half] *= fade;
#pragma unroll
    for (int keys = 0; keys < 4 * kWords; ++keys) {
      Pack<T, 2> rounded;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float weight = fast_exp2(scores[keys * 4 + half * 2 + i] - finite_or_zero(top));
        masses_[half] += weight;
        rounded.set(i, static_cast<T>(weight));
      }
      weights[keys / 2][keys % 2 * 2 + half] = rounded.words[0];
    }
    return fade;
  }

  // Returns a row's top score and its sum of weights. A whole warp calls this.
  __device__ float2 stats(int half) const {
    return {tops_[half], warp_sum<kRowLanes>(masses_[half])};
  }

  // Stores a row's values from column `first` on. A row that saw no key gives zeros.
  template <int kSums>
  __device__ void store(const float (&sums)[kSums], int half, int first, float2 stats) const {
    if (row(half) >= p_.rows()) return;
    const Partials& partials = p_.partials;
    const int64_t partial = (p_.request() * p_.rows() + row(half)) * partials.splits + blockIdx.y;
    if (partials.splits > 1 && first + first_column() == 0) partials.stats[partial] = stats;
    if (partials.splits > 1 && stats.y == 0.0f) return;
    const float inverse_mass = stats.y == 0.0f ? 0.0f : 1.0f / stats.y;
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const int64_t at = partial * kRank + first + i * 8 + first_column();
      const float* own = sums + i * 4 + half * 2;
      if (partials.splits > 1) {
        *reinterpret_cast<float2*>(partials.sums + at) = {own[0], own[1]};
        continue;
      }
      Pack<T, 2> result;
      result.set(0, static_cast<T>(own[0] * inverse_mass));
      result.set(1, static_cast<T>(own[1] * inverse_mass));
      *reinterpret_cast<Pack<T, 2>*>(pointer<T>(partials.output) + at) = result;
    }
  }

 private:
  const Params& p_;
  const int tile_;
  int lengths_[2];
  float tops_[2] = {-INFINITY, -INFINITY};
  float masses_[2] = {};
};

template <int kSums>
__device__ void fade_row(float (&sums)[kSums], int half, float fade) {
#pragma unroll
  for (int i = half * 2; i < kSums; i += 4) sums[i] *= fade, sums[i + 1] *= fade;
}

// `kernel_for` takes a value of the element type, and whether there is a tree.
template <typename KernelFor>
void launch_latent(const CudaStream& stream, DType dtype, const LatentAttention& attention,
                   const TreeMask& tree, const LatentPlan& plan, int threads, int shared_bytes,
                   KernelFor kernel_for) {
  const uint32_t block_size = attention.block_size;
  require(cuda::std::has_single_bit(block_size) && plan.splits <= kMaxMergedSplits,
          "latent_attention takes blocks whose size is a power of two, and at most 64 splits");
  Params p{attention, tree};
  const int64_t requests = attention.positions.rows;
  p.partials = partials_in(plan.scratch, requests * p.rows(), plan.splits, kRank, attention.output);
  p.table = table_of(attention.table, block_size, attention.entries, attention.max_length);
  p.row_blocks = ceil_div(p.rows(), plan.tiles * kTileRows);
  dispatch_16_bits(dtype, [&](auto element) {
    launch(stream, {dim3(requests * p.row_blocks, plan.splits), threads, shared_bytes},
           kernel_for(element, tree.bits != 0), p);
    if (plan.splits > 1) launch_merge<decltype(element)>(stream, p.partials);
  });
}

}  // namespace mtp::latent
