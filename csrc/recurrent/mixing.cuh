// What a step and a prefill both do to a token before the recurrence.
#pragma once

#include "recurrent/state_tile.cuh"

namespace mtp {

constexpr float kNormEps = 1e-6f;
constexpr float kLinearSoftplus = 20.0f;  // Above this, torch's softplus is its input.

struct alignas(8) Gates {
  float g;
  float beta;
};

template <typename T>
__device__ float head_parameter(const Values& values, int head) {
  const Address data = values.matrix.data;
  return values.dtype == DType::kFloat32 ? pointer<float>(data)[head]
                                         : static_cast<float>(pointer<T>(data)[head]);
}

// `a` and `b` are a token's rows.
template <typename T>
__device__ Gates gates_of(const DeltaWeights& weights, const T* a, const T* b, int head) {
  const float biased = static_cast<float>(a[head]) + head_parameter<T>(weights.dt_bias, head);
  const float softplus = biased > kLinearSoftplus ? biased : log1pf(expf(biased));
  return {-expf(head_parameter<T>(weights.a_log, head)) * softplus,
          round_to<T>(1.0f / (1.0f + expf(-static_cast<float>(b[head]))))};
}

// The convolution's weights for a lane's channels of one head.
template <typename Weight>
struct Filter {
  using Taps = Pack<Weight, kDeltaTaps>;
  Taps channels[kQuad];

  __device__ Filter(const DeltaWeights& weights, int head) {
    const Taps* taps = pointer<Taps>(weights.conv.matrix.data) + head * kDeltaHead;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) channels[i] = taps[lane() * kQuad + i];
  }

  // Takes kDeltaTaps tokens, the oldest first. It rounds where transformers does.
  template <typename T>
  __device__ Quad activate(const Channels<T>* inputs) const {
    Quad mixed;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      float sum = 0.0f;
#pragma unroll
      for (int tap = kHistory; tap >= 0; --tap)
        sum += static_cast<float>(inputs[tap].get(i)) * static_cast<float>(channels[i].get(tap));
      sum = round_to<Weight>(sum);
      mixed.set(i, round_to<T>(sum / (1.0f + expf(-sum))));
    }
    return mixed;
  }
};

__device__ inline float warp_dot(const Quad& left, const Quad& right) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) sum += left.get(i) * right.get(i);
  return warp_sum(sum);
}

// Scales the warp's head to this L2 norm.
__device__ inline void normalize(Quad& head, float norm) {
  const float scale = rsqrtf(warp_dot(head, head) + kNormEps) * norm;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) head.set(i, head.get(i) * scale);
}

}  // namespace mtp
