// Where a projection's sums go, with its bias and residual. A thread moves a quad of one token's
// outputs at a time.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

constexpr int kMaxWeights = 4;

template <typename T>
struct Bias {
  const T* values;
  bool round_first;  // as a matmul followed by an add does; addmm rounds once

  Bias() = default;
  Bias(Address bias, bool round_before_bias)
      : values(pointer<const T>(bias)), round_first(bias && round_before_bias) {}
  explicit Bias(const Product& product) : Bias(product.bias, product.round_before_bias) {}

  __device__ float of_row(int row) const { return values ? static_cast<float>(values[row]) : 0.0f; }
  __device__ T add(float sum, float bias) const {
    return static_cast<T>((round_first ? round_to<T>(sum) : sum) + bias);
  }
};

template <typename T>
struct Destination {
  using Outputs = Pack<T, kQuad>;

  Bias<T> bias;
  T* output;
  const T* residual;  // optional, laid out as the output
  int rows;
  bool whole_quads;  // every quad is full and aligned, so it moves with one instruction

  Destination() = default;
  Destination(const Bias<T>& bias, Address output, Address residual, int rows, int tile_rows)
      : bias(bias),
        output(pointer<T>(output)),
        residual(pointer<T>(residual)),
        rows(rows),
        whole_quads((rows | tile_rows) % kQuad == 0 &&
                    (output | residual | reinterpret_cast<Address>(bias.values)) % kVectorBytes ==
                        0) {}

  // Gives zeros past `count` values, and where there is no source.
  __device__ Outputs load(const T* source, int64_t at, int count) const {
    Outputs values{};
    if (!source) return values;
    if (whole_quads) return *reinterpret_cast<const Outputs*>(source + at);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) values.set(i, source[at + i]);
    }
    return values;
  }

  template <typename Value>
  __device__ void store(const Pack<Value, kQuad>& values, Value* destination, int count) const {
    if (whole_quads) {
      *reinterpret_cast<Pack<Value, kQuad>*>(destination) = values;
      return;
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) destination[i] = values.get(i);
    }
  }

  // The residual is added after the product is rounded.
  __device__ Outputs finish(const Quad& sums, const Outputs& biases,
                            const Outputs& residuals) const {
    Outputs results;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const T product = bias.add(sums.get(i), biases.get(i));
      const float added = residuals.get(i);
      results.set(i, residual ? T(static_cast<float>(product) + added) : product);
    }
    return results;
  }
};

}  // namespace mtp
