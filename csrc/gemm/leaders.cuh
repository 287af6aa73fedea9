// Each token's best row: over a thread's tiles, then over its block, then over the device.
#pragma once

#include <cuda/atomic>

#include "common/argmax_key.cuh"
#include "common/error.h"
#include "gemm/weight_stream/tile.cuh"

namespace mtp {

// A 16-bit logit's rank lies above the complement of the thread's own row number, in one register.
class Leader {
 public:
  __device__ void offer(uint32_t rank, int wave, int half) {
    const uint16_t earliness = ~(wave * Rows::kHalves + half);
    best_ = max(best_, rank << kOrderBits | earliness);
  }

  __device__ ArgmaxKey key(const Tiling& tiling) const {
    const int order = static_cast<uint16_t>(~best_);
    const uint32_t row = tiling.first_row(order / Rows::kHalves) + Rows::row(order % Rows::kHalves);
    return best_ ? make_key(best_ >> kOrderBits, row) : 0;
  }

 private:
  using Rows = TileSums<16>;  // the rows are the same with any number of tokens
  static constexpr int kOrderBits = 16;

  uint32_t best_ = 0;
};

// A thread numbers the rows it sees, two a wave, in 16 bits.
inline void check_leaders_fit(const StreamPlan& plan, int64_t rows) {
  constexpr int64_t kMaxWaves = 1 << 15;
  require(plan.splits == 1 && rows <= kMaxWaves * plan.row_blocks * plan.tile_rows,
          "a head takes no split, and at most 32768 tiles a block");
}

inline int warp_keys_bytes(const Tiling& tiling, int tokens) {
  return tiling.groups * kGroupThreads / kWarpSize * tokens * sizeof(ArgmaxKey);
}

// All threads call this, and thread t gets token t's key. A token has kSpan neighbouring columns of
// the tile, and key_of takes the index of a token among those in this thread's slots.
template <int kColumns, int kSpan = 1, typename KeyOf>
__device__ ArgmaxKey max_over_block(int multiplying_threads, ArgmaxKey* warp_keys, KeyOf key_of) {
  using Sums = TileSums<kColumns>;
  constexpr int kTokens = kColumns / kSpan;
  static_assert(kTokens <= kGroupThreads, "there must be a thread for each token");
  const int warps = multiplying_threads / kWarpSize;
  const int warp = threadIdx.x / kWarpSize;

  // Reduce over the warp, once every warp has left the pipeline's memory.
  __syncthreads();
  if (warp < warps) {
#pragma unroll
    for (int index = 0; index < Sums::kSlots / kSpan; ++index) {
      ArgmaxKey key = key_of(index);
#pragma unroll
      for (int lanes = Sums::kLanesPerRow; lanes < kWarpSize; lanes *= 2) {
        key = max(key, __shfl_xor_sync(kFullWarp, key, lanes));
      }
      if (threadIdx.x % kWarpSize < Sums::kLanesPerRow) {
        warp_keys[warp * kTokens + Sums::token(index * kSpan) / kSpan] = key;
      }
    }
  }
  __syncthreads();

  ArgmaxKey key = 0;
  if (threadIdx.x < kTokens) {
    for (int w = 0; w < warps; ++w) key = max(key, warp_keys[w * kTokens + threadIdx.x]);
  }
  return key;
}

// All threads of all blocks call this, with max_over_block's result.
template <typename T>
__device__ void merge_winners(ArgmaxKey key, int tokens, int blocks, const HeadOutputs& outputs) {
  using DeviceWord = cuda::atomic_ref<ArgmaxKey, cuda::thread_scope_device>;
  ArgmaxKey* device_keys = pointer<ArgmaxKey>(outputs.scratch);
  const int token = threadIdx.x;
  if (token < tokens) DeviceWord(device_keys[token]).fetch_max(key, cuda::memory_order_relaxed);
  __syncthreads();

  // The last block to arrive turns the keys into tokens.
  const bool arrived_last =
      threadIdx.x == 0 &&
      DeviceWord(device_keys[tokens]).fetch_add(1, cuda::memory_order_acq_rel) == blocks - 1;
  if (__syncthreads_or(arrived_last) && token < tokens) {
    store_winner<T>(DeviceWord(device_keys[token]).load(cuda::memory_order_relaxed), token,
                    outputs.tokens, outputs.values);
  }
}

}  // namespace mtp
