// The LM head for sampling: the weight stream with an epilogue that keeps each token's best row
// after Gumbel noise.
#include "gemm/leaders.cuh"
#include "gemm/weight_stream/launch.cuh"
#include "sampling/gumbel.cuh"

namespace mtp {
namespace {

template <typename T>
struct NoisyParams {
  Bias<T> bias;
  Noise noise;
  HeadOutputs outputs;
};

template <typename T, int kTokens>
class NoisyEpilogue {
 public:
  using Params = NoisyParams<T>;

  static int shared_bytes(const Tiling& tiling) { return warp_keys_bytes(tiling, kTokens); }

  __device__ NoisyEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : params_(params), tiling_(tiling), warp_keys_(reinterpret_cast<ArgmaxKey*>(shared)) {}

  __device__ void consume(TileSums<kTokens>& sums, int wave) {
    int rows[Sums::kHalves];
    int64_t ids[Sums::kHalves];
    float biases[Sums::kHalves];
#pragma unroll
    for (int half = 0; half < Sums::kHalves; ++half) {
      const bool exists = Sums::row(half) < tiling_.rows_in(wave);
      rows[half] = exists ? tiling_.first_row(wave) + Sums::row(half) : -1;
      ids[half] = token_of(params_.noise, max(rows[half], 0));
      biases[half] = params_.bias.of_row(max(rows[half], 0));
    }
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      // Two slots cover eight tokens, so the whole warp leaves together.
      if (slot / 2 * 8 >= tiling_.tokens) break;
      const RowNoise noise(params_.noise, min(Sums::token(slot), tiling_.tokens - 1));
      ArgmaxKey key = 0;
#pragma unroll
      for (int half = 0; half < Sums::kHalves; ++half) {
        const T logit = params_.bias.add(sums.at(half, slot), biases[half]);
        const uint32_t rank = rank_of(noise.score(static_cast<float>(logit), ids[half]));
        if (rows[half] >= 0) key = max(key, make_key(rank, rows[half]));
      }
#pragma unroll
      for (int lanes = Sums::kLanesPerRow; lanes < kWarpSize; lanes *= 2) {
        key = max(key, __shfl_xor_sync(kFullWarp, key, lanes));
      }
      if (keeps(slot)) leaders_[slot / kSharers] = max(leaders_[slot / kSharers], key);
    }
  }

  __device__ void finish() {
    const ArgmaxKey key = max_over_block<kTokens>(
        tiling_.multiplying_threads(), warp_keys_,
        [&](int slot) { return keeps(slot) ? leaders_[slot / kSharers] : 0; });
    merge_winners<T>(key, tiling_.tokens, gridDim.y, params_.outputs);
  }

 private:
  using Sums = TileSums<kTokens>;
  // A key for each slot would not fit in registers, so the lanes with the same slots share them.
  static constexpr int kSharers = kWarpSize / Sums::kLanesPerRow;

  __device__ static bool keeps(int slot) {
    return slot % kSharers == threadIdx.x % kWarpSize / Sums::kLanesPerRow;
  }

  const Params& params_;
  const Tiling& tiling_;
  ArgmaxKey* warp_keys_;
  ArgmaxKey leaders_[ceil_div(Sums::kSlots, kSharers)] = {};
};

}  // namespace

void noisy_head_argmax(const CudaStream& stream, const Product& product, const StreamPlan& plan,
                       const Noise& noise, const HeadOutputs& outputs) {
  require(plan.splits == 1 && !outputs.values && !outputs.logits,
          "a noisy head takes no split, and gives only tokens");
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    launch_weight_stream<T, NoisyEpilogue>(stream, {product}, plan,
                                           NoisyParams<T>{Bias<T>(product), noise, outputs});
  });
}

}  // namespace mtp
