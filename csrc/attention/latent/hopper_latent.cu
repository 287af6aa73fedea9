// Latent attention on wgmma, for 64 rows by 64 keys at a time.
//
// The first group of warps scores a chunk, while the second loads the next one. Then each sums half
// of the latents' values, since that is all that its registers hold.
#include "attention/latent/latent.cuh"
#include "gemm/weight_stream/hopper_ptx.cuh"
#include "gemm/weight_stream/k_tile.cuh"

namespace mtp {
namespace latent {
namespace {

// This is mirrored in mtp_ops/ops/attention/latent_attention.py.
constexpr int kChunkKeys = kGroupRows;
constexpr int kThreads = 2 * kGroupThreads;
constexpr int kKTileValues = kKTileBytes / kValueBytes;
constexpr int kRankKTiles = kRank / kKTileValues, kGroupKTiles = kRankKTiles / 2;
static_assert(kRotated == kKTileValues);
// A matrix has 64 queries or keys, as eight K-tiles of latents and one of rotated values.
constexpr int kKTileStride = kGroupRows * kKTileBytes;
constexpr int kMatrixBytes = (kRankKTiles + 1) * kKTileStride;
constexpr int kKeySlices = kChunkKeys / kSlice;

// Each thread of the first group leaves these for its twin in the second.
struct Handover {
  uint4 weights[kKeySlices][kGroupThreads];
  float2 factors[kGroupThreads];  // the fades, and at the end the sums of weights
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A group copies a matrix, and a warp 16 of its rows. Lane i has the sources of row i % 16. Rows
// from `present` on become zeros, since they may be NaN.
template <typename T>
__device__ void copy_matrix(uint32_t matrix, const T* latent, const T* rotated, int present) {
  constexpr int kRowsAtOnce = kWarpSize / kVectorsPerRow;
  const int first = threadIdx.x % kGroupThreads / kWarpSize * kTileRows;
  const int vector = lane() % kVectorsPerRow;
  const auto source = [&](const T* own, int row) {
    return pointer<const T>(__shfl_sync(kFullWarp, reinterpret_cast<Address>(own), row)) +
           vector * kVectorSize<T>;
  };
#pragma unroll 1
  for (int row = lane() / kVectorsPerRow; row < kTileRows; row += kRowsAtOnce) {
    const uint32_t to = matrix + k_tile_offset(first + row, vector);
    const T* from = source(latent, row);
#pragma unroll
    for (int i = 0; i < kRankKTiles; ++i)
      copy_or_clear_async(to + i * kKTileStride, from + i * kKTileValues, first + row < present);
    copy_or_clear_async(to + kRankKTiles * kKTileStride, source(rotated, row),
                        first + row < present);
  }
  commit_copies();
}

template <typename T>
__device__ void score(TileSums<kChunkKeys>& scores, uint32_t queries, uint32_t keys) {
  const uint64_t own = hopper::k_tile_descriptor(queries), seen = hopper::k_tile_descriptor(keys);
  hopper::pin(scores);
  hopper::begin_products();
#pragma unroll
  for (int k_tile = 0; k_tile <= kRankKTiles; ++k_tile) {
#pragma unroll
    for (int at = 0; at < kKTileBytes; at += kProductBytes) {
      const int offset = k_tile * kKTileStride + at;
      hopper::multiply<T>(scores, hopper::skip_bytes(own, offset),
                          hopper::skip_bytes(seen, offset));
    }
  }
  hopper::commit_products();
}

template <typename T>
__device__ void accumulate(TileSums<kKTileValues> (&sums)[kGroupKTiles],
                           const uint32_t (&weights)[kKeySlices][4], uint32_t values) {
  const uint64_t first = hopper::transposed_descriptor(values);
#pragma unroll
  for (auto& each : sums) hopper::pin(each);
  hopper::begin_products();
#pragma unroll
  for (int slice = 0; slice < kKeySlices; ++slice) {
#pragma unroll
    for (int k_tile = 0; k_tile < kGroupKTiles; ++k_tile) {
      const int offset = k_tile * kKTileStride + slice * kSlice * kKTileBytes;
      hopper::multiply_by_rows<T>(sums[k_tile], weights[slice], hopper::skip_bytes(first, offset));
    }
  }
  hopper::commit_products();
  hopper::await_products();
#pragma unroll
  for (auto& each : sums) hopper::pin(each);
}
#endif

template <typename T, bool kTree>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_latent_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t unaligned[];
  uint8_t* memory = unaligned + -shared_address(unaligned) % hopper::kSwizzleAlignment;
  const uint32_t queries = shared_address(memory), stages = queries + kMatrixBytes;
  Handover& handover = *reinterpret_cast<Handover*>(memory + 3 * kMatrixBytes);
  const LatentAttention& a = p.attention;
  // The shuffle tells the compiler that a warp's lanes agree on what follows from this.
  const int group = __shfl_sync(kFullWarp, threadIdx.x / kGroupThreads, 0);
  const int twin = threadIdx.x % kGroupThreads, first_row = blockIdx.x % p.row_blocks * kGroupRows;
  const int copied = twin / kWarpSize * kTileRows + lane() % kTileRows;
  const int step = gridDim.y * kChunkKeys;
  int first = blockIdx.y * kChunkKeys;
  wait_for_previous_launch();
  release_next_launch();

  // A chunk's cells are loaded a step before its keys.
  Cell cell(p.table, p.request(), first + copied);
  if (group == 0) {
    copy_matrix(queries, p.query<T>(a.latent, first_row + copied),
                p.query<T>(a.rotated, first_row + copied), p.rows() - first_row);
  }
  const int last = p.last_position();
  const auto load = [&](int start, int stage) {
    if (start > last) return;
    const int entry = cell.entry(p.table, start + copied);
    const auto key = [&](const Heads& keys) {
      return pointer<const T>(keys.data) + entry * keys.token_stride;
    };
    copy_matrix(stages + stage * kMatrixBytes, key(a.latent.keys), key(a.rotated.keys),
                last + 1 - start);
    cell = Cell(p.table, p.request(), start + step + copied);
  };
  if (group == 1) load(first, 0);
  TileSoftmax<T, kTree> softmax(p, first_row / kTileRows + twin / kWarpSize);
  TileSums<kKTileValues> sums[kGroupKTiles] = {};

  for (int stage = 0; first <= last; first += step, stage ^= 1) {
    const uint32_t keys = stages + stage * kMatrixBytes;
    await_copies<0>();
    hopper::publish_shared_writes();
    __syncthreads();
    if (group == 1) {
      load(first + step, stage ^ 1);
    } else {
      TileSums<kChunkKeys> scores = {};
      score<T>(scores, queries, keys);
      const uint32_t shown[2][2] = {{softmax.shown(0, first), softmax.shown(0, first + 32)},
                                    {softmax.shown(1, first), softmax.shown(1, first + 32)}};
      hopper::await_products();
      hopper::pin(scores);
      uint32_t weights[kKeySlices][4];
      handover.factors[twin] = {softmax.weigh(scores.value, 0, shown[0], weights),
                                softmax.weigh(scores.value, 1, shown[1], weights)};
#pragma unroll
      for (int slice = 0; slice < kKeySlices; ++slice) {
        const uint32_t* own = weights[slice];
        handover.weights[slice][twin] = {own[0], own[1], own[2], own[3]};
      }
    }
    __syncthreads();
    uint32_t weights[kKeySlices][4];
#pragma unroll
    for (int slice = 0; slice < kKeySlices; ++slice) {
      const uint4 own = handover.weights[slice][twin];
      memcpy(weights[slice], &own, sizeof(own));
    }
    const float2 fades = handover.factors[twin];
#pragma unroll
    for (auto& each : sums) fade_row(each.value, 0, fades.x), fade_row(each.value, 1, fades.y);
    accumulate<T>(sums, weights, keys + group * kGroupKTiles * kKTileStride);
  }

  // Without keys, the queries have not been waited for.
  await_copies<0>();
  float2 stats[2] = {softmax.stats(0), softmax.stats(1)};
  __syncthreads();
  if (group == 0) handover.factors[twin] = {stats[0].y, stats[1].y};
  __syncthreads();
  stats[0].y = handover.factors[twin].x, stats[1].y = handover.factors[twin].y;
#pragma unroll
  for (int i = 0; i < 2 * kGroupKTiles; ++i) {
    const int k_tile = i / 2, half = i % 2;
    softmax.store(sums[k_tile].value, half, (group * kGroupKTiles + k_tile) * kKTileValues,
                  stats[half]);
  }
#else
  __trap();
#endif
}

}  // namespace
}  // namespace latent

void hopper_latent_attention(const CudaStream& stream, DType dtype,
                             const LatentAttention& attention, const TreeMask& tree,
                             const LatentPlan& plan) {
  using namespace latent;
  require(plan.tiles * kTileRows == kGroupRows, "Hopper's block of latent attention has 4 tiles");
  const int shared_bytes = hopper::kSwizzleAlignment + 3 * kMatrixBytes + sizeof(Handover);
  launch_latent(stream, dtype, attention, tree, plan, kThreads, shared_bytes,
                [](auto element, bool tree) {
                  using T = decltype(element);
                  return tree ? hopper_latent_kernel<T, true> : hopper_latent_kernel<T, false>;
                });
}

}  // namespace mtp
