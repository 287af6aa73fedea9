// The LM head: the weight stream with an epilogue that keeps each token's best row.
#include <cuda/atomic>

#include "common/argmax_key.cuh"
#include "weight_stream/launch.cuh"

namespace mtp {
namespace {

// A thread numbers the rows it sees, two a wave, in 16 bits.
constexpr int kMaxWaves = 1 << 15;

template <typename T>
struct HeadParams {
  Bias<T> bias;
  HeadOutputs outputs;
};

template <typename T, int kTokens>
class ArgmaxEpilogue {
 public:
  using Params = HeadParams<T>;

  static int shared_bytes(const Tiling& tiling) {
    return tiling.groups * kGroupThreads / kWarpSize * kTokens * sizeof(ArgmaxKey);
  }

  __device__ ArgmaxEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : params_(params), tiling_(tiling), warp_keys_(reinterpret_cast<ArgmaxKey*>(shared)) {}

  // Rounds the sums to logits and updates this thread's leaders; no thread talks to another.
  __device__ void consume(TileSums<kTokens>& sums, int wave) {
#pragma unroll
    for (int half = 0; half < Sums::kHalves; ++half) {
      if (Sums::row(half) >= tiling_.rows_in(wave)) continue;
      const int row = tiling_.first_row(wave) + Sums::row(half);
      const float bias = params_.bias.of_row(row);
      const uint16_t earliness = ~(wave * Sums::kHalves + half);
#pragma unroll
      for (int slot = 0; slot < Sums::kSlots; ++slot) {
        const T logit = params_.bias.add(sums.at(half, slot), bias);
        leaders_[slot] = max(leaders_[slot], Leader{rank_of(logit)} << kOrderBits | earliness);
        if (params_.outputs.logits && Sums::token(slot) < tiling_.tokens) {
          pointer<T>(params_.outputs.logits)[int64_t{Sums::token(slot)} * tiling_.rows + row] =
              logit;
        }
      }
    }
  }

  __device__ void finish() {
    ArgmaxKey* device_keys = pointer<ArgmaxKey>(params_.outputs.scratch);
    const int warps = tiling_.multiplying_threads() / kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    const int token = threadIdx.x;

    // Over the warp, once every warp has left the pipeline's memory.
    __syncthreads();
    if (warp < warps) {
#pragma unroll
      for (int slot = 0; slot < Sums::kSlots; ++slot) {
        ArgmaxKey key = key_of(leaders_[slot]);
#pragma unroll
        for (int lanes = Sums::kLanesPerRow; lanes < kWarpSize; lanes *= 2) {
          key = max(key, __shfl_xor_sync(kFullWarp, key, lanes));
        }
        if (threadIdx.x % kWarpSize < Sums::kLanesPerRow) {
          warp_keys_[warp * kTokens + Sums::token(slot)] = key;
        }
      }
    }
    __syncthreads();

    // Over the block, then the device.
    if (token < tiling_.tokens) {
      ArgmaxKey key = 0;
      for (int w = 0; w < warps; ++w) key = max(key, warp_keys_[w * kTokens + token]);
      DeviceWord(device_keys[token]).fetch_max(key, cuda::memory_order_relaxed);
    }
    __syncthreads();

    // The last block to arrive turns the keys into tokens.
    const bool arrived_last =
        threadIdx.x == 0 &&
        DeviceWord(device_keys[tiling_.tokens]).fetch_add(1, cuda::memory_order_acq_rel) ==
            gridDim.y - 1;
    if (__syncthreads_or(arrived_last) && token < tiling_.tokens) {
      store_winner<T>(DeviceWord(device_keys[token]).load(cuda::memory_order_relaxed), token,
                      params_.outputs.tokens, params_.outputs.values);
    }
  }

 private:
  using Sums = TileSums<kTokens>;
  using DeviceWord = cuda::atomic_ref<ArgmaxKey, cuda::thread_scope_device>;
  // A rank above the complement of the thread's own row number: one register for 16-bit logits.
  using Leader = cuda::std::conditional_t<sizeof(T) == 2, uint32_t, unsigned long long>;
  static constexpr int kOrderBits = 16;
  static_assert(kTokens <= kGroupThreads, "finish() has a thread for each token");

  __device__ ArgmaxKey key_of(Leader leader) const {
    const int order = static_cast<uint16_t>(~leader);
    const uint32_t row =
        tiling_.first_row(order / Sums::kHalves) + Sums::row(order % Sums::kHalves);
    return leader ? make_key(leader >> kOrderBits, row) : 0;
  }

  const Params& params_;
  const Tiling& tiling_;
  ArgmaxKey* warp_keys_;
  Leader leaders_[Sums::kSlots] = {};
};

}  // namespace

void lm_head_argmax(const Queue& queue, const Product& product, const StreamPlan& plan,
                    const HeadOutputs& outputs) {
  require(plan.splits == 1 &&
              product.weight.rows <= int64_t{kMaxWaves} * plan.row_blocks * plan.tile_rows,
          "lm_head_argmax takes no split, and at most 32768 tiles a block");
  dispatch_dtype(product.dtype, [&](auto element) {
    using T = decltype(element);
    launch_weight_stream<T, ArgmaxEpilogue>(queue, {product}, plan,
                                            HeadParams<T>{Bias<T>(product), outputs});
  });
}

}  // namespace mtp
