// The LM head: the weight stream with an epilogue that keeps each token's best row.
#include "gemm/leaders.cuh"
#include "gemm/weight_stream/launch.cuh"

namespace mtp {
namespace {

template <typename T>
struct HeadParams {
  Bias<T> bias;
  HeadOutputs outputs;
};

template <typename T, int kTokens>
class ArgmaxEpilogue {
 public:
  using Params = HeadParams<T>;

  static int shared_bytes(const Tiling& tiling) { return warp_keys_bytes(tiling, kTokens); }

  __device__ ArgmaxEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : params_(params), tiling_(tiling), warp_keys_(reinterpret_cast<ArgmaxKey*>(shared)) {}

  // Rounds the sums to logits and updates this thread's leaders; no thread talks to another.
  __device__ void consume(TileSums<kTokens>& sums, int wave) {
#pragma unroll
    for (int half = 0; half < Sums::kHalves; ++half) {
      if (Sums::row(half) >= tiling_.rows_in(wave)) continue;
      const int row = tiling_.first_row(wave) + Sums::row(half);
      const float bias = params_.bias.of_row(row);
#pragma unroll
      for (int slot = 0; slot < Sums::kSlots; ++slot) {
        const T logit = params_.bias.add(sums.at(half, slot), bias);
        leaders_[slot].offer(rank_of(logit), wave, half);
        if (params_.outputs.logits && Sums::token(slot) < tiling_.tokens) {
          pointer<T>(params_.outputs.logits)[int64_t{Sums::token(slot)} * tiling_.rows + row] =
              logit;
        }
      }
    }
  }

  __device__ void finish() {
    const ArgmaxKey key =
        max_over_block<kTokens>(tiling_.multiplying_threads(), warp_keys_,
                                [&](int slot) { return leaders_[slot].key(tiling_); });
    merge_winners<T>(key, tiling_.tokens, gridDim.y, params_.outputs);
  }

 private:
  using Sums = TileSums<kTokens>;

  const Params& params_;
  const Tiling& tiling_;
  ArgmaxKey* warp_keys_;
  Leader leaders_[Sums::kSlots];
};

}  // namespace

void lm_head_argmax(const CudaStream& stream, const Product& product, const StreamPlan& plan,
                    const HeadOutputs& outputs) {
  check_leaders_fit(plan, product.weight.rows);
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    launch_weight_stream<T, ArgmaxEpilogue>(stream, {product}, plan,
                                            HeadParams<T>{Bias<T>(product), outputs});
  });
}

}  // namespace mtp
