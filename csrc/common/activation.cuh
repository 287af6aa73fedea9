// The functions that a gate goes through.
#pragma once

#include "kernels.h"

namespace mtp {

// GELU's tanh form is x * sigmoid(2 u), so all three are one quotient.
__device__ inline float activated(Activation activation, float x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  const bool is_gelu = activation == Activation::kGeluTanh;
  const float argument = is_gelu ? kTwiceRootOfTwoOverPi * (x + kCubic * x * x * x) : x;
  return (activation == Activation::kSigmoid ? 1.0f : x) / (1.0f + expf(-argument));
}

}  // namespace mtp
