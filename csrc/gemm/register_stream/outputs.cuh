// Adds up the register stream's partial sums, always in the same order, and stores the products.
#pragma once

#include "common/launch.cuh"
#include "gemm/destination.cuh"
#include "gemm/register_stream/fragments.cuh"

namespace mtp::registers {

constexpr int kSummingThreads = 256;

// Several weights are tiled as one tall one, in which each starts on a new tile.
template <typename T>
struct Outputs {
  Destination<T> of_weight[kMaxWeights];
  int first_tiles[kMaxWeights];
  int tiles;
  int tokens;
  float* scratch;  // [splits, tokens, rows], if there are splits

  __host__ __device__ int rows() const { return tiles * kTileRows; }
  __device__ int weight_of(int tile) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxWeights; ++i) index += tile >= first_tiles[i];
    return index;
  }
  __device__ Quad* partial(int split, int token, int row) const {
    return reinterpret_cast<Quad*>(scratch + (int64_t{split} * tokens + token) * rows() + row);
  }
};

// This is made ahead of the sums, so that its loads take no time of their own.
template <typename T>
class OutputQuad {
 public:
  __device__ OutputQuad(const Outputs<T>& outputs, int token, int tall_row, bool exists)
      : weight_(outputs.weight_of(tall_row / kTileRows)) {
    const Destination<T>& to = outputs.of_weight[weight_];
    const int row = tall_row - outputs.first_tiles[weight_] * kTileRows;
    at_ = int64_t{token} * to.rows + row;
    count_ = exists ? to.rows - row : 0;
    if (count_ <= 0) return;
    biases_ = to.load(to.bias.values, row, count_);
    residuals_ = to.load(to.residual, at_, count_);
  }

  __device__ void store(const Outputs<T>& outputs, const Quad& sums) const {
    const Destination<T>& to = outputs.of_weight[weight_];
    if (count_ > 0) to.store(to.finish(sums, biases_, residuals_), to.output + at_, count_);
  }

 private:
  int weight_, count_;
  int64_t at_;
  Pack<T, kQuad> biases_, residuals_;
};

// The parts lie `pitch` quads apart.
__device__ inline Quad sum_parts(const Quad* first, int parts, int64_t pitch) {
  Quad sums = *first;
#pragma unroll 4
  for (int part = 1; part < parts; ++part) {
    const Quad next = first[part * pitch];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sums.set(i, sums.get(i) + next.get(i));
  }
  return sums;
}

// The grid is (quads, tokens).
template <typename T>
__global__ void __launch_bounds__(kSummingThreads)
    sum_splits_kernel(const __grid_constant__ Outputs<T> outputs, int splits) {
  release_next_launch();
  wait_for_previous_launch();
  const int row = (blockIdx.x * kSummingThreads + threadIdx.x) * kQuad;
  if (row >= outputs.rows()) return;
  const OutputQuad<T> quad(outputs, blockIdx.y, row, true);
  const int64_t pitch = int64_t{outputs.tokens} * outputs.rows() / kQuad;
  quad.store(outputs, sum_parts(outputs.partial(0, blockIdx.y, row), splits, pitch));
}

}  // namespace mtp::registers
