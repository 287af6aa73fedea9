// The weight stream over a head's codes. For each row and token it stores a ceiling, the highest
// logit that the row can have; with 4 bits, just its estimate. Each block also names its leaders.
#include <type_traits>

#include "gemm/leaders.cuh"
#include "gemm/weight_stream/launch.cuh"
#include "screening/screen.cuh"

namespace mtp::screen {
namespace {

template <typename T>
struct EstimateParams {
  Bias<T> bias;
  Screen screen;
};

template <typename T, typename Code, int kPlaneRows>
class EstimateEpilogue {
 public:
  using Params = EstimateParams<T>;

  static int shared_bytes(const Tiling& tiling) {
    return warp_keys_bytes(tiling, kColumns / kPlanes);
  }

  __device__ EstimateEpilogue(const Params& params, const Tiling& tiling, uint8_t* shared)
      : params_(params), tiling_(tiling), warp_keys_(reinterpret_cast<ArgmaxKey*>(shared)) {
    load_rows(0);
  }

  __device__ void consume(SumsOf<Code, kPlaneRows>& sums, int wave) {
    const Screen& screen = params_.screen;
    const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
    if (warp_row >= tiling_.rows_in(wave)) return;
    // A row past the end gets rank zero, below any real row's, so that it cannot lead.
    const uint32_t real_rows = (Sums::row(0) < tiling_.rows_in(wave) ? 0x0000ffff : 0) |
                               (Sums::row(1) < tiling_.rows_in(wave) ? 0xffff0000 : 0);
    const int64_t run = (tiling_.first_row(wave) + warp_row) / kRunRows;
    uint32_t* words = pointer<uint32_t>(screen.ceilings) + run * screen.tokens * kRunWords +
                      Sums::row(0) % kRunRows;

#pragma unroll
    for (int index = 0; index < kOwnTokens; ++index) {
      const int token = Sums::token(index * kPlanes) / kPlanes;
      const TokenTerms terms =
          pointer<TokenTerms>(screen.token_terms)[min(token, screen.tokens - 1)];
      float estimates[Sums::kHalves], highest[Sums::kHalves];
#pragma unroll
      for (int half = 0; half < Sums::kHalves; ++half) {
        const RowTerms& row = rows_[half];
        const float product =
            fmaf(kPlaneBase, sums.at(half, index * kPlanes), sums.at(half, index * kPlanes + 1));
        estimates[half] = fmaf(product, row.scale * terms.step, terms.offset);
        highest[half] = fmaf(row.error, terms.length, fmaf(row.mass, terms.step, estimates[half]));
      }
      const uint32_t ranks = ranks_of(estimates) & real_rows;
      leaders_[index].offer(ranks & 0xffff, wave, 0);
      leaders_[index].offer(ranks >> 16, wave, 1);
      const uint32_t ceilings = kIsPacked<Code> ? ranks : ranks_of(highest);
      if (token < screen.tokens) words[token * kRunWords] = ceilings;
    }
    load_rows(wave + 1);
  }

  __device__ void finish() {
    const ArgmaxKey key =
        max_over_block<kColumns, kPlanes>(tiling_.multiplying_threads(), warp_keys_,
                                          [&](int index) { return leaders_[index].key(tiling_); });
    if (threadIdx.x < params_.screen.tokens) {
      pointer<ArgmaxKey>(params_.screen.block_leaders)[threadIdx.x * gridDim.y + blockIdx.y] = key;
    }
  }

 private:
  using Sums = SumsOf<Code, kPlaneRows>;
  static constexpr int kColumns = Sums::kSlots * Sums::kLanesPerRow;
  static constexpr int kOwnTokens = Sums::kSlots / kPlanes;

  // This loads a tile ahead, or each tile would end with a trip to memory.
  __device__ void load_rows(int wave) {
#pragma unroll
    for (int half = 0; half < Sums::kHalves; ++half) {
      if (Sums::row(half) >= tiling_.rows_in(wave)) continue;
      const int row = tiling_.first_row(wave) + Sums::row(half);
      biases_[half] = params_.bias.of_row(row);
      if constexpr (kIsPacked<Code>) {
        rows_[half].scale = pointer<float>(params_.screen.row_terms)[row];
      } else {
        rows_[half] = pointer<RowTerms>(params_.screen.row_terms)[row];
      }
    }
  }

  // This does Bias::add and rank_of for both of this thread's rows at once.
  __device__ uint32_t ranks_of(const float (&sums)[Sums::kHalves]) const {
    float2 logits{sums[0], sums[1]};
    if (params_.bias.round_first) logits = {round_to<T>(logits.x), round_to<T>(logits.y)};
    // A bias of +inf gives NaN with a sum that rounds to -inf, and NaN is the highest logit.
    logits.x += biases_[0] == INFINITY ? nanf("") : biases_[0];
    logits.y += biases_[1] == INFINITY ? nanf("") : biases_[1];
    return rank_pair<T>(logits);
  }

  const Params& params_;
  const Tiling& tiling_;
  ArgmaxKey* warp_keys_;
  RowTerms rows_[Sums::kHalves] = {};
  float biases_[Sums::kHalves] = {};
  Leader leaders_[kOwnTokens];
};

template <typename T, typename Code>
void launch_estimate(const CudaStream& stream, const StreamPlan& plan,
                     const EstimateParams<T>& params) {
  const Products products{{{}, params.screen.planes, params.screen.codes}};
  const auto launch_with = [&](auto plane_rows) {
    constexpr int kRows = decltype(plane_rows)::value;
    launch_main_loop<Code, kRows, EstimateEpilogue<T, Code, kRows>>(stream, products, plan, params);
  };
  if constexpr (!kIsPacked<Code>) {
    if (plan.token_tile == 16) return launch_with(std::integral_constant<int, 16>());
  }
  if (plan.token_tile == 32) return launch_with(std::integral_constant<int, 32>());
  if (plan.token_tile == 64) return launch_with(std::integral_constant<int, 64>());
  if (plan.token_tile == 128) return launch_with(std::integral_constant<int, 128>());
  require(false, "no screen is compiled for the plan's token tile");
}

}  // namespace

void estimate(const CudaStream& stream, const Product& product, const Screen& screen,
              const StreamPlan& plan) {
  check_leaders_fit(plan, screen.codes.rows);
  require(plan.tile_rows % kRunRows == 0, "a screen's tiles must be whole runs");
  require(screen.planes.rows <= plan.token_tile, "the plan's token tile is too small");
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    const auto launch = screen.bits == 8 ? launch_estimate<T, int8_t> : launch_estimate<T, Nibbles>;
    launch(stream, plan, {Bias<T>(product), screen});
  });
}

}  // namespace mtp::screen
