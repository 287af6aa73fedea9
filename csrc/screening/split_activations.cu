// Conditions each token's activations, rounds them to 16-bit integers and splits those into bytes.
#include <cub/block/block_reduce.cuh>

#include "common/row_batches.cuh"
#include "screening/screen.cuh"

namespace mtp::screen {
namespace {

constexpr int kThreads = kRowThreads;
constexpr int kPack = 8;
constexpr float kLargestInteger = 127 * kPlaneBase + 127;
constexpr float kTiny = 0x1p-48f;
constexpr float kHuge = 0x1p60f;

struct Totals {
  float input_peak;
  float peak;
  float squares;
  float offset;
};

__device__ Totals combine(const Totals& a, const Totals& b) {
  return {fmaxf(a.input_peak, b.input_peak), fmaxf(a.peak, b.peak), a.squares + b.squares,
          a.offset + b.offset};
}

__device__ TokenTerms terms_of(const Totals& totals) {
  const float length = sqrtf(totals.squares) + kTiny;
  if (!(length <= kHuge)) return {nanf(""), 0.0f, nanf("")};
  if (totals.input_peak == 0.0f) return {};
  return {fmaxf(totals.peak, kTiny) / kLargestInteger, totals.offset, length};
}

// There is a block for each token.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    split_kernel(const Matrix activations, const __grid_constant__ Screen screen) {
  using Column = Pack<__nv_bfloat16, kPack>;
  using Bytes = Pack<int8_t, kPack>;
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float shared_step;
  const int token = blockIdx.x;
  const int packs = activations.columns / kPack;

  Column scales[kRowLoads], means[kRowLoads];
  Pack<T, kPack> inputs[kRowLoads];
  const auto load_columns = [&](int slot, int at) {
    scales[slot] = pointer<Column>(screen.column_scales)[at];
    means[slot] = pointer<Column>(screen.mean)[at];
  };
  const auto load_input = [&](int slot, int at) {
    inputs[slot] = pointer<Pack<T, kPack>>(activations.data)[token * packs + at];
  };
  const auto conditioned = [&](int slot, int i) {
    return static_cast<float>(inputs[slot].get(i)) * static_cast<float>(scales[slot].get(i));
  };

  // The norm has waited for all earlier work, so the copy can be read, here and by the next launch.
  const int last_batch = (packs - 1) / kRowBatch * kRowBatch;
  for_each_in_batch(last_batch, packs, load_columns);
  release_next_launch();
  wait_for_previous_launch();

  // Measure the row from the last batch to the first, which then stays in registers.
  Totals totals{};
  for (int first = last_batch; first >= 0; first -= kRowBatch) {
    if (first < last_batch) for_each_in_batch(first, packs, load_columns);
    for_each_in_batch(first, packs, load_input);
    for_each_in_batch(first, packs, [&](int slot, int) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float x = static_cast<float>(inputs[slot].get(i));
        const float y = conditioned(slot, i);
        totals = combine(totals,
                         {fabsf(x), fabsf(y), y * y, x * static_cast<float>(means[slot].get(i))});
      }
    });
  }
  totals = Reduce(storage).Reduce(totals,
                                  [](const Totals& a, const Totals& b) { return combine(a, b); });
  if (threadIdx.x == 0) {
    const TokenTerms terms = terms_of(totals);
    pointer<TokenTerms>(screen.token_terms)[token] = terms;
    shared_step = terms.step;
    if (screen.survivors) {
      pointer<int64_t>(screen.survivors)[token] = 0;
      if (token == 0) pointer<int64_t>(screen.survivors)[gridDim.x] = 0;
    }
  }
  __syncthreads();

  // Round and split, with zeros against the codes' padding.
  const float steps_per_unit = shared_step > 0.0f ? 1.0f / shared_step : 0.0f;
  const int packs_per_row = screen.planes.columns / kPack;
  const int low_nibbles_row = screen.planes.rows - kPlanes * gridDim.x;
  const int padded_packs = packs_per_row * 8 / screen.bits;
  for (int first = 0; first < padded_packs; first += kRowBatch) {
    if (first > 0) {
      for_each_in_batch(first, packs, load_columns);
      for_each_in_batch(first, packs, load_input);
    }
    for_each_in_batch(first, padded_packs, [&](int slot, int at) {
      Bytes high{}, low{};
      if (at < packs) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const int integer = __float2int_rn(conditioned(slot, i) * steps_per_unit);
          high.set(i, (integer + kPlaneBase / 2) >> 8);
          low.set(i, integer);
        }
      }
      const bool for_low_nibbles = at >= packs_per_row;
      Bytes* target = pointer<Bytes>(screen.planes.data) +
                      (kPlanes * token + for_low_nibbles * low_nibbles_row) * packs_per_row +
                      (at - for_low_nibbles * packs_per_row);
      target[0] = high;
      target[packs_per_row] = low;
    });
  }
}

}  // namespace

void split_activations(const CudaStream& stream, const Product& product, const Screen& screen) {
  require(product.activations.row_stride == product.activations.columns,
          "a screen takes activations without gaps");
  dispatch_16_bits(product.dtype, [&](auto element) {
    const auto kernel = split_kernel<decltype(element)>;
    leave_room_for_a_pipeline(stream.device, kernel);
    launch(stream, {dim3(product.activations.rows), kThreads}, kernel, product.activations, screen);
  });
}

}  // namespace mtp::screen
