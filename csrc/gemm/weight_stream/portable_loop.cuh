// The weight stream for any GPU from sm_80 on, and for fp32: four warps both load (cp.async) and
// multiply (mma up to 16 bits; fused multiply-adds for fp32, which tensor cores would round).
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cuda/std/type_traits>

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "gemm/weight_stream/slab.cuh"

namespace mtp::portable {

constexpr int kStages = 4;

// A stage is one slab: 64 weight rows, then the token rows.
template <int kTokens>
constexpr int kStageBytes = (kGroupRows + kTokens) * kSlabBytes;

// Copies a slab of `rows` rows from `first_row` on, with zeros past the last column.
template <typename T>
__device__ void load_rows(uint8_t* destination, const Matrix& matrix, int first_row, int rows,
                          int step) {
  const int vector = threadIdx.x % kVectorsPerRow;
  const int64_t column = (step * kVectorsPerRow + vector) * kVectorSize<T>;
  for (int row = threadIdx.x / kVectorsPerRow; row < rows; row += kGroupThreads / kVectorsPerRow) {
    uint8_t* target = destination + slab_offset(row, vector);
    if (column < matrix.columns) {
      const T* source = pointer<T>(matrix.data) + (first_row + row) * matrix.row_stride + column;
      __pipeline_memcpy_async(target, source, kVectorBytes);
    } else {
      *reinterpret_cast<uint4*>(target) = {};
    }
  }
}

// Adds the product of a warp's weight fragments and the same depth of all tokens.
template <typename T, int kTokens, typename Sum>
__device__ void multiply_fragments(TileSums<kTokens, Sum>& sums, const uint32_t (&a)[4],
                                   const uint8_t* activations, int product) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int token = 0; token < kTokens; token += 16) {
    uint32_t b[4];
    load_fragments(b, shared_address(activations) + slab_offset(token + lane / 16 * 8 + lane % 8,
                                                                2 * product + lane / 8 % 2));
    if constexpr (sizeof(T) == 1) {
      mma_16x8x32(sums.value + token / 2, a, b[0], b[1]);
      mma_16x8x32(sums.value + token / 2 + 4, a, b[2], b[3]);
    } else {
      mma_16x8x16<T>(sums.value + token / 2, a, b[0], b[1]);
      mma_16x8x16<T>(sums.value + token / 2 + 4, a, b[2], b[3]);
    }
  }
}

template <typename T, int kTokens, typename Sum>
__device__ void multiply_slab(TileSums<kTokens, Sum>& sums, const uint8_t* weights,
                              const uint8_t* activations) {
  using Sums = TileSums<kTokens, Sum>;
  if constexpr (sizeof(T) <= 2) {
#pragma unroll
    for (int product = 0; product < kSlabBytes / kProductBytes; ++product) {
      uint32_t a[4];
      load_weight_fragments(a, shared_address(weights), product);
      if constexpr (kIsPacked<T>) {
        uint32_t low[4];
        unpack_nibbles(a, low);
        multiply_fragments<T>(sums, low, activations + kTokens * kSlabBytes, product);
      }
      multiply_fragments<T>(sums, a, activations, product);
    }
  } else {
#pragma unroll
    for (int vector = 0; vector < kVectorsPerRow; ++vector) {
#pragma unroll
      for (int half = 0; half < Sums::kHalves; ++half) {
        const auto w =
            *reinterpret_cast<const float4*>(weights + slab_offset(Sums::row(half), vector));
#pragma unroll
        for (int slot = 0; slot < Sums::kSlots; ++slot) {
          const auto x = *reinterpret_cast<const float4*>(activations +
                                                          slab_offset(Sums::token(slot), vector));
          float& sum = sums.at(half, slot);
          sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
        }
      }
    }
  }
}

template <typename T, int kTokens, typename Epilogue>
__global__ void __launch_bounds__(kGroupThreads)
    weight_stream_kernel(const Matrix weights, const Matrix activations, const Tiling tiling,
                         const __grid_constant__ typename Epilogue::Params params) {
  extern __shared__ __align__(kSlabBytes) uint8_t shared[];
  constexpr int kTokenOffset = kGroupRows * kSlabBytes;
  const int steps = ceil_div<int>(tiling.depth, kSlabBytes / sizeof(T));
  const int waves = tiling.waves();

  const auto stage_of = [&](int load) { return shared + load % kStages * kStageBytes<kTokens>; };
  // Commits even when there is nothing left, so that waiting can count groups.
  const auto start_load = [&](int load) {
    const int wave = load / steps;
    if (wave < waves) {
      load_rows<T>(stage_of(load), weights, tiling.first_row(wave), tiling.rows_in(wave),
                   load % steps);
      load_rows<T>(stage_of(load) + kTokenOffset, activations, 0, tiling.tokens, load % steps);
    }
    __pipeline_commit();
  };

  wait_for_previous_launch();
  for (int load = 0; load < kStages - 1; ++load) start_load(load);

  Epilogue epilogue(params, tiling, shared);
  for (int wave = 0, load = 0; wave < waves; ++wave) {
    SumsOf<T, kTokens> sums{};
    for (int step = 0; step < steps; ++step, ++load) {
      // After this barrier the stage is complete, and everyone has left the one before it.
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      start_load(load + kStages - 1);
      multiply_slab<T>(sums, stage_of(load), stage_of(load) + kTokenOffset);
    }
    epilogue.consume(sums, wave);
  }
  epilogue.finish();
}

}  // namespace mtp::portable
