// The four launches of a screened head, and the terms that pass between them. docs/screening.md has
// the proof, and mtp_ops/ops/screening/screen_bound.py the same arithmetic in PyTorch.
#pragma once

#include "common/argmax_key.cuh"
#include "common/launch.cuh"

namespace mtp::screen {

// An activation is an integer of two signed bytes, in neighbouring rows of the planes.
constexpr int kPlanes = 2;
constexpr int kPlaneBase = 256;

// Ceilings are stored in runs, each the rows of one warp. A word has the two rows of one thread.
constexpr int kRunRows = 16;
constexpr int kRunWords = kRunRows / 2;

// In both, NaN marks values for which the proof does not hold. It makes a ceiling NaN, which beats
// every cut, and a cut NaN, which is dropped.
struct alignas(16) RowTerms {
  float scale;
  float error;  // times a token's length
  float mass;   // times its step
  float drift;  // times its length: how far an fp32 sum can be from the true one
};

struct alignas(16) TokenTerms {
  float step;
  float offset;
  float length;
};

void split_activations(const CudaStream& stream, const Product& product, const Screen& screen);
void estimate(const CudaStream& stream, const Product& product, const Screen& screen,
              const StreamPlan& plan);
void cut(const CudaStream& stream, const Product& product, const Screen& screen, int blocks,
         int guesses);
void rescore(const CudaStream& stream, const Product& product, const Screen& screen,
             const Noise& noise, const HeadOutputs& outputs);

}  // namespace mtp::screen
