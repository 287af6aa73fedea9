// The weight stream with only sm_80's instructions: cp.async and mma.sync.
//
// A warp has its own tiles, whose weights it copies and multiplies alone. A team of warps shares
// its activations, and so a pipeline and a barrier. The teams of a block, and those of the other
// splits, take the steps of K in turn.
#pragma once

#include "common/mma.cuh"
#include "gemm/portable/outputs.cuh"

namespace mtp::portable {

constexpr int kMmaTokens = 8;
constexpr int kMaxTeams = 15;  // Each has a hardware barrier, and the block has one too.
constexpr int kMaxStages = 4;
// A thread then has 80 registers, 128 or 168.
template <int kTokens, int kWarpTiles>
constexpr int kMaxWarps = kWarpTiles == 1 ? 24 : kTokens <= 32 ? 16 : kTokens == 64 ? 12 : 8;

// A team's stage has each of its tiles' weights, and then the tokens' rows. When the loop ends,
// the same memory takes the sums, as [team][token][row].
struct Pipeline {
  int team_warps;
  int teams;
  int stages;
  int early_stages;
  int block_tiles;
  int token_rows;
  int weight_bytes;
  int stage_bytes;
  int stride;  // from a team's step to its next

  // The padding spreads a warp's stores over all banks.
  __host__ __device__ int sums_pitch() const { return block_tiles * kTileRows + kQuad; }
  int shared_bytes() const {
    return teams * std::max<int>(stages * stage_bytes, token_rows * sums_pitch() * sizeof(float));
  }
};

template <typename Weights>
struct Params {
  Matrix activations;
  PortableWeight weights[kMaxWeights];
  typename Weights::Layout layout;
  Outputs<typename Weights::Element> outputs;
  Pipeline pipeline;
};

// A team's warps take turns to copy two tokens' rows.
template <typename T>
class ActivationCursor {
 public:
  __device__ ActivationCursor(const Matrix& rows, int first_token, int tokens, int step,
                              uint32_t destination)
      : tokens_(kept(tokens - own_token())),
        columns_(rows.columns - own_column(step)),
        destination_(kept(destination + own_token() * kRowPitch + own_column(0) * sizeof(T))),
        source_(pointer<T>(rows.data) + (first_token + own_token()) * rows.row_stride +
                own_column(step)),
        pitch_(blockDim.y * kRowsPerCopy * rows.row_stride) {}

  // Columns past K become zeros, since a NaN there would spoil a sum even with a weight of zero.
  __device__ void copy_next(int steps, uint32_t offset) {
    const T* source = source_;
#pragma unroll 1
    for (int token = 0; token < tokens_; token += blockDim.y * kRowsPerCopy, source += pitch_)
      copy_or_clear_async(destination_ + offset + token * kRowPitch, source, columns_ > 0);
    source_ += steps * kStepColumns;
    columns_ -= steps * kStepColumns;
  }

 private:
  __device__ static int own_token() { return threadIdx.y * kRowsPerCopy + lane() / kRowVectors; }
  __device__ static int own_column(int step) {
    return step * kStepColumns + lane() % kRowVectors * kVectorSize<T>;
  }

  int tokens_, columns_;  // from this lane's next vector on
  uint32_t destination_;
  const T* source_;
  int64_t pitch_;
};

// The grid is (row blocks, splits, token tiles).
template <typename Weights, int kTokens, int kWarpTiles>
class Warp {
  using T = typename Weights::Element;
  using Cursor = typename Weights::Cursor;
  static constexpr int kTokenGroups = kTokens / kMmaTokens;

 public:
  __device__ Warp(const Params<Weights>& p, uint8_t* shared)
      : p_(p),
        pipeline_(p.pipeline),
        shared_(shared),
        // The shuffle tells the compiler that a warp's lanes agree on what follows from this.
        team_(__shfl_sync(kFullWarp, threadIdx.z, 0)),
        tokens_(min(kTokens, p.outputs.tokens - first_token())),
        policy_(gridDim.z == 1 ? evict_first_policy() : evict_normal_policy()),
        weights_{cursor(0), cursor(kWarpTiles - 1)},
        activations_(p.activations, first_token(), tokens_, first_step(), token_memory()),
        weight_reader_(p.layout, tile_memory(0)),
        token_reader_(token_memory(), min(lane_row(), tokens_ - 1)) {}

  __device__ void run() {
    const int all_steps = ceil_div<int>(p_.activations.columns, kStepColumns);
    const int ahead = pipeline_.stages - 1, stride = pipeline_.stride;
    const auto exists = [&](int stage) { return first_step() + stage * stride < all_steps; };

    // Ask for some weights while the last kernel still runs, and fill the pipeline when it ends.
#pragma unroll 1
    for (int stage = 0; stage < pipeline_.early_stages && exists(stage); ++stage)
      copy_weights(stage * pipeline_.stage_bytes);
    wait_for_previous_launch();
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) {
      if (exists(stage)) {
        if (stage >= pipeline_.early_stages) copy_weights(stage * pipeline_.stage_bytes);
        activations_.copy_next(stride, stage * pipeline_.stage_bytes);
      }
      commit_copies();
    }
    const OutputQuad<T> first_quad = output_quad(thread());

    const uint32_t last_stage = ahead * pipeline_.stage_bytes;
    uint32_t stage = 0, free_stage = last_stage;
    for (int left = all_steps - first_step(); left > 0; left -= stride) {
      await_step();
      if (left > ahead * stride) {
        copy_weights(free_stage);
        activations_.copy_next(stride, free_stage);
      } else {
        release_next_launch();  // Memory is about to fall idle, so the next kernel may use it.
      }
      commit_copies();
      multiply(stage);
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + pipeline_.stage_bytes;
    }
    __syncthreads();
    share_sums();
    __syncthreads();
    store(first_quad);
  }

 private:
  __device__ static int thread() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * kWarpSize + threadIdx.x;
  }
  __device__ static int first_token() { return blockIdx.z * kTokens; }
  __device__ static int own_tile(int index) { return threadIdx.y * kWarpTiles + index; }
  __device__ int first_tile() const { return blockIdx.x * pipeline_.block_tiles; }
  __device__ int first_step() const { return blockIdx.y * pipeline_.teams + team_; }

  // These are addresses in the team's first stage.
  __device__ uint32_t team_memory() const {
    return shared_address(shared_) + team_ * pipeline_.stages * pipeline_.stage_bytes;
  }
  __device__ uint32_t tile_memory(int index) const {
    return team_memory() + own_tile(index) * p_.layout.step_bytes;
  }
  __device__ uint32_t token_memory() const { return team_memory() + pipeline_.weight_bytes; }

  // A tile past the end reads the last one again, and its sums are not stored.
  __device__ Cursor cursor(int index) const {
    const int tile = min(first_tile() + own_tile(index), p_.outputs.tiles - 1);
    const int weight = p_.outputs.weight_of(tile);
    return Cursor(p_.layout, p_.weights[weight], tile - p_.outputs.first_tiles[weight],
                  first_step(), tile_memory(index));
  }

  __device__ void copy_weights(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i)
      weights_[i].copy_next(p_.layout, pipeline_.stride, stage, policy_);
  }

  // After this the oldest step has arrived, and no warp still reads the one before it.
  __device__ void await_step() const {
    await_copies<kMaxStages - 2>();
    if (pipeline_.stages < 4) await_copies<1>();
    if (pipeline_.stages < 3) await_copies<0>();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team_), "r"(blockDim.y * kWarpSize) : "memory");
  }

  // The sums of tokens past the last are garbage, which reaches no other token.
  __device__ void multiply(uint32_t stage) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Fragments weights[kWarpTiles];
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i)
        weights[i] = weight_reader_.load(stage + i * p_.layout.step_bytes, half);
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group) {
        const LaneRow x = token_reader_.load(stage, group * kMmaTokens, half);
#pragma unroll
        for (int word = 0; word < kLaneColumns / 2; word += 2) {
#pragma unroll
          for (int i = 0; i < kWarpTiles; ++i) {
            const uint32_t *upper = weights[i].rows[0].words, *lower = weights[i].rows[1].words;
            const uint32_t tile[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
            mma_16x8x16<T>(sums_[i][group], tile, x.words[word], x.words[word + 1]);
          }
        }
      }
    }
  }

  __device__ float* shared_sums(int team, int token, int row) const {
    return reinterpret_cast<float*>(shared_) +
           (team * pipeline_.token_rows + token) * pipeline_.sums_pitch() + row;
  }

  // Of each 16 rows by 8 tokens, a lane has two rows by two neighbouring tokens.
  __device__ void share_sums() const {
#pragma unroll
    for (int slot = 0; slot < 2 * kTokenGroups; ++slot) {
      const int token = slot / 2 * kMmaTokens + lane() % kLanesPerRow * 2 + slot % 2;
      if (kTokens == kMmaTokens && token >= tokens_) continue;
      float* to = shared_sums(team_, token, own_tile(0) * kTileRows + lane_row());
#pragma unroll
      for (int row = 0; row < kWarpTiles * kLaneRows; ++row)
        to[row * kRowsApart] = sums_[row / kLaneRows][slot / 2][row % kLaneRows * 2 + slot % 2];
    }
  }

  // The block's quads are numbered token by token.
  __device__ int quads_per_token() const { return pipeline_.block_tiles * kTileRows / kQuad; }
  __device__ OutputQuad<T> output_quad(unsigned index) const {
    const int token = index / quads_per_token(), row = index % quads_per_token() * kQuad;
    return {p_.outputs, first_token() + token, first_tile() * kTileRows + row,
            token < tokens_ && gridDim.y == 1};
  }

  __device__ void store(OutputQuad<T> quad) const {
    const int threads = pipeline_.teams * pipeline_.team_warps * kWarpSize;
    const int team_pitch = pipeline_.token_rows * pipeline_.sums_pitch() / kQuad;
#pragma unroll 1
    for (unsigned index = thread(); index < tokens_ * quads_per_token(); index += threads) {
      const OutputQuad<T> next = output_quad(index + threads);
      const int token = index / quads_per_token(), row = index % quads_per_token() * kQuad;
      const Quad sums = sum_parts(reinterpret_cast<const Quad*>(shared_sums(0, token, row)),
                                  pipeline_.teams, team_pitch);
      quad.store(p_.outputs, sums);
      quad = next;
      const int tall_row = first_tile() * kTileRows + row;
      if (gridDim.y > 1 && tall_row < p_.outputs.rows())
        *p_.outputs.partial(blockIdx.y, first_token() + token, tall_row) = sums;
    }
  }

  const Params<Weights>& p_;
  const Pipeline& pipeline_;
  uint8_t* const shared_;
  const int team_, tokens_;
  const uint64_t policy_;
  Cursor weights_[2];
  ActivationCursor<T> activations_;
  const typename Weights::Reader weight_reader_;
  const RowReader token_reader_;
  float sums_[kWarpTiles][kTokenGroups][4] = {};
};

// A block is (lanes, a team's warps, teams).
template <typename Weights, int kTokens, int kWarpTiles>
__global__ void __launch_bounds__((kMaxWarps<kTokens, kWarpTiles> * kWarpSize), 1)
    portable_stream_kernel(const __grid_constant__ Params<Weights> params) {
  extern __shared__ __align__(kVectorBytes) uint8_t memory[];
  Warp<Weights, kTokens, kWarpTiles>(params, memory).run();
}

}  // namespace mtp::portable
