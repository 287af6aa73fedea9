// Gather, RMSNorm, gate, residual and concat in one launch, rounding where eager PyTorch rounds.
#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/row_batches.cuh"
#include "gemm/destination.cuh"

// This comes last, so that only this file's assertion stays in a release build.
#undef NDEBUG
#include <cassert>

namespace mtp {
namespace {

constexpr int kThreads = kRowThreads;
constexpr int kMaxParts = 2;
constexpr int kCacheLineBytes = 128;
constexpr int kPieceBytes = 1024;
constexpr int kMinResidentBlocks = 4;
constexpr int kShareColumns = kThreads * kVectorSize<__half>;
constexpr int kMaxShares = 16;

struct NormParams {
  NormPart parts[kMaxParts];
  Matrix output;
  Address scratch;
  int scratch_words;
  bool releases_early;
  Prefetch prefetches[kMaxWeights];
};

// A prefetch is harmless before the previous launch ends, because L2 is coherent.
__device__ void prefetch_to_l2(Address data, int64_t bytes) {
  for (int64_t at = threadIdx.x * kCacheLineBytes; at < bytes; at += kThreads * kCacheLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
  }
}

__host__ __device__ int pieces_per_row(const Prefetch& prefetch) {
  return ceil_div(prefetch.row_bytes, kPieceBytes);
}

// Each thread prefetches one piece of each weight.
__device__ void prefetch_piece(const Prefetch& prefetch, int block) {
#if __CUDA_ARCH__ >= 900
  if (prefetch.rows == 0) return;
  const int piece = block * kThreads + threadIdx.x;
  const int row = piece / pieces_per_row(prefetch);
  const int offset = piece % pieces_per_row(prefetch) * kPieceBytes;
  if (row >= prefetch.rows) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   prefetch.data + row * prefetch.pitch_bytes + offset),
               "r"(min(kPieceBytes, prefetch.row_bytes - offset)));
#endif
}

// Returns null for an id outside the table. The load is volatile, because the id is also read
// before the previous launch has ended, and that value must not stay in L1.
template <typename T>
__device__ const T* source_row(const NormPart& part, int64_t token) {
  int64_t row = token;
  if (part.ids) {
    row = part.ids_are_int64 ? pointer<volatile int64_t>(part.ids)[token]
                             : pointer<volatile int32_t>(part.ids)[token];
  }
  if (row < 0 || row >= part.input.rows) return nullptr;
  return pointer<T>(part.input.data) + row * part.input.row_stride;
}

// Returns the norm's product, before its last cast.
template <typename T, typename Weight>
__device__ float scaled(const NormPart& part, float unit, float scale) {
  if (part.unit_offset) scale += 1.0f;
  return part.cast_first ? round_to<Weight>(round_to<T>(unit) * round_to<Weight>(scale))
                         : unit * scale;
}

template <typename Row>
__device__ Row gates_at(const NormPart& part, const Row* source) {
  return *pointer<Row>(reinterpret_cast<Address>(source) - part.input.data + part.gate);
}

// Without a norm the blocks along z share a row, a pack for each thread.
template <typename T, int kPack>
__device__ void copy_row(const NormPart& part, const Pack<T, kPack>* input, int packs,
                         Pack<T, kPack>* output) {
  for (int at = blockIdx.z * kThreads + threadIdx.x; at < packs; at += gridDim.z * kThreads) {
    const auto* source = input + at * part.input.column_stride;
    Pack<T, kPack> values = *source;
    if (part.gate) {
      const auto gates = gates_at(part, source);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float gate =
            round_to<T>(activated(part.activation, static_cast<float>(gates.get(i))));
        values.set(i, static_cast<T>(gate * static_cast<float>(values.get(i))));
      }
    }
    output[at] = values;
  }
}

// The row is shared in the same way, so a head lies in adjacent lanes of one warp.
template <typename Weight, typename T, int kPack>
__device__ void normalise_heads(const NormPart& part, const Pack<T, kPack>* input, int packs,
                                Pack<T, kPack>* output) {
  const int lanes = part.head_size / kPack;
  const unsigned head = kFullWarp >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize & -lanes);
  const auto weights = pointer<const Pack<Weight, kPack>>(part.weight)[threadIdx.x & (lanes - 1)];
  for (int at = blockIdx.z * kThreads + threadIdx.x; at < packs; at += gridDim.z * kThreads) {
    Pack<T, kPack> values = input[at];
    const auto gates = gates_at(part, input + at);
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float value = static_cast<float>(values.get(i));
      squares += value * value;
    }
    for (int step = 1; step < lanes; step *= 2) squares += __shfl_xor_sync(head, squares, step);
    const float factor = rsqrtf(squares / part.head_size + part.eps);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float normed = scaled<T, Weight>(part, static_cast<float>(values.get(i)) * factor,
                                             static_cast<float>(weights.get(i)));
      values.set(
          i, static_cast<T>(normed * activated(part.activation, static_cast<float>(gates.get(i)))));
    }
    output[at] = values;
  }
}

__device__ float inverse_rms(const NormPart& part, float thread_squares) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float result;
  const float squares = Reduce(storage).Sum(thread_squares);
  if (threadIdx.x == 0) result = rsqrtf(squares / part.input.columns + part.eps);
  __syncthreads();
  return result;
}

// A row of one batch needs a single trip to memory. That matters because a second trip would queue
// behind the weight loads of the next kernel.
template <typename Weight, bool kAdds, typename T, int kPack>
__device__ void normalise_row(const NormPart& part, const Pack<T, kPack>* input, int packs,
                              Pack<T, kPack>* output) {
  if (!kAdds && part.gate) return normalise_heads<Weight>(part, input, packs, output);
  Pack<T, kPack> values[kRowLoads], residuals[kRowLoads];
  const float after = kAdds && part.factor ? static_cast<float>(*pointer<T>(part.factor)) : 1.0f;
  Pack<Weight, kPack> weights[kRowLoads];
  const auto load_value = [&](int slot, int at) {
    values[slot] = input[at * part.input.column_stride];
  };
  const auto load_operands = [&](int slot, int at) {
    weights[slot] = pointer<const Pack<Weight, kPack>>(part.weight)[at];
    if constexpr (kAdds)
      residuals[slot] = pointer<Pack<T, kPack>>(part.residual)[int64_t{blockIdx.x} * packs + at];
  };

  // Sum the squares from the last batch to the first, which then stays in registers.
  float squares = 0.0f;
  for_each_in_batch(0, packs, load_operands);
  for (int first = (packs - 1) / kRowBatch * kRowBatch; first >= 0; first -= kRowBatch) {
    for_each_in_batch(first, packs, load_value);
    for_each_in_batch(first, packs, [&](int slot, int) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float value = static_cast<float>(values[slot].get(i));
        squares += value * value;
      }
    });
  }
  const float factor = inverse_rms(part, squares);

  // Scale and store.
  for (int first = 0; first < packs; first += kRowBatch) {
    if (first > 0) {
      for_each_in_batch(first, packs, load_value);
      for_each_in_batch(first, packs, load_operands);
    }
    for_each_in_batch(first, packs, [&](int slot, int at) {
      Pack<T, kPack> results;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float unit = static_cast<float>(values[slot].get(i)) * factor;
        const float scale = static_cast<float>(weights[slot].get(i));
        float result = scaled<T, Weight>(part, unit, scale);
        if constexpr (kAdds) {
          result =
              round_to<T>(round_to<T>(result) + static_cast<float>(residuals[slot].get(i))) * after;
        }
        results.set(i, static_cast<T>(result));
      }
      output[at] = results;
    });
  }
}

// There is a block for each token (x) and part (y), then blocks that only prefetch.
template <typename T, int kPack, bool kAdds>
__global__ void __launch_bounds__(kThreads, kAdds ? kMinResidentBlocks / 2 : kMinResidentBlocks)
    rms_norm_kernel(const __grid_constant__ NormParams p) {
  using Row = Pack<T, kPack>;
  if (p.releases_early) release_next_launch();
  if (blockIdx.x >= p.output.rows) {
    if (blockIdx.y > 0) return;
    for (const Prefetch& prefetch : p.prefetches)
      prefetch_piece(prefetch, (blockIdx.x - p.output.rows) * gridDim.z + blockIdx.z);
    return;
  }

  const NormPart& part = p.parts[blockIdx.y];
  const int64_t token = blockIdx.x;
  const int packs = part.input.columns / kPack;

  // The next kernel floods memory with weight loads, so ask for this one's data ahead of them.
  if (part.weight && token == 0) {
    const int64_t scales = part.gate ? part.head_size : part.input.columns;
    prefetch_to_l2(part.weight, scales * (part.weight_is_fp32 ? 4 : sizeof(T)));
  }
  if (kPack > 1 && p.prefetches[0].rows > 0 && blockIdx.z == 0) {
    if (const T* likely_row = source_row<T>(part, token)) {
      prefetch_to_l2(reinterpret_cast<Address>(likely_row), part.input.columns * sizeof(T));
    }
  }
  // The wait comes first if the next kernel counts on everything before this launch having ended.
  wait_for_previous_launch();
  release_next_launch();

  if (token == 0 && blockIdx.y == 0 && blockIdx.z == 0) {
    for (int i = threadIdx.x; i < p.scratch_words; i += kThreads) {
      pointer<uint64_t>(p.scratch)[i] = 0;
    }
  }

  Row* output = reinterpret_cast<Row*>(pointer<T>(p.output.data) + token * p.output.row_stride +
                                       (blockIdx.y ? p.parts[0].input.columns : 0));
  const Row* input = reinterpret_cast<const Row*>(source_row<T>(part, token));
  if (!input) {
    // A row without columns has no address either.
    assert((threadIdx.x > 0 || packs == 0) && "mtp-ops: an id is outside the embedding table");
  } else if (!part.weight) {
    copy_row(part, input, packs, output);
  } else if (part.weight_is_fp32) {
    normalise_row<float, kAdds>(part, input, packs, output);
  } else {
    normalise_row<T, kAdds>(part, input, packs, output);
  }
}

template <typename T>
bool has_vector_rows(const Matrix& matrix) {
  return matrix.data % kVectorBytes == 0 && matrix.column_stride == 1 &&
         matrix.columns % kVectorSize<T> == 0 && matrix.row_stride % kVectorSize<T> == 0;
}

template <typename T, bool kAdds>
auto kernel_for(bool vectors) {
  return vectors ? rms_norm_kernel<T, kVectorSize<T>, kAdds> : rms_norm_kernel<T, 1, kAdds>;
}

}  // namespace

void rms_norm(const CudaStream& stream, DType dtype, const std::vector<NormPart>& parts,
              const Matrix& output, Address scratch, int scratch_words,
              const std::vector<Prefetch>& prefetches, bool releases_early) {
  require(!parts.empty() && parts.size() <= kMaxParts, "rms_norm takes one or two parts");
  require(prefetches.size() <= kMaxWeights, "rms_norm prefetches up to four weights");
  NormParams params{{parts.front(), parts.back()}, output, scratch, scratch_words, releases_early};
  std::copy(prefetches.begin(), prefetches.end(), params.prefetches);
  int pieces = 0;
  for (const Prefetch& prefetch : prefetches)
    pieces = std::max(pieces, prefetch.rows * pieces_per_row(prefetch));
  const NormPart& first = parts[0];
  const bool divides = parts.size() == 1 && (first.gate || !first.weight) && !first.ids;
  const int shares =
      divides ? std::clamp<int64_t>(ceil_div<int64_t>(output.columns, kShareColumns), 1, kMaxShares)
              : 1;
  const int prefetch_blocks = ceil_div(pieces, kThreads * shares);
  const LaunchShape shape{dim3(output.rows + prefetch_blocks, parts.size(), shares), kThreads};
  dispatch_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    bool vectors = has_vector_rows<T>(output);
    for (const NormPart& part : parts) {
      vectors = vectors && has_vector_rows<T>(part.input) &&
                (part.weight | part.gate | part.residual) % kVectorBytes == 0;
    }
    const unsigned lanes = first.head_size / kVectorSize<T>;
    require(!first.gate || !first.weight ||
                (vectors && lanes <= kWarpSize && cuda::std::has_single_bit(lanes)),
            "a gated norm takes aligned heads of up to 32 vectors, a power of two");
    const auto kernel =
        first.residual ? kernel_for<T, true>(vectors) : kernel_for<T, false>(vectors);
    leave_room_for_a_pipeline(stream.device, kernel);
    launch(stream, shape, kernel, params);
  });
}

}  // namespace mtp
