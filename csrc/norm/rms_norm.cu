// Gather, RMSNorm and concat in one launch, rounding where eager PyTorch rounds.
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kMaxParts = 2;
constexpr int kCacheLineBytes = 128;
constexpr int kPieceBytes = 1024;
constexpr int kMinResidentBlocks = 4;

struct NormParams {
  NormPart parts[kMaxParts];
  Matrix output;
  Address scratch;
  int scratch_words;
  Prefetch prefetch;
};

// Harmless before the previous launch ends, because L2 is coherent.
__device__ void prefetch_to_l2(Address data, int64_t bytes) {
  for (int64_t at = threadIdx.x * kCacheLineBytes; at < bytes; at += kThreads * kCacheLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
  }
}

__host__ __device__ int pieces_per_row(const Prefetch& prefetch) {
  return ceil_div(prefetch.row_bytes, kPieceBytes);
}

// A piece for each thread.
__device__ void prefetch_piece(const Prefetch& prefetch, int block) {
#if __CUDA_ARCH__ >= 900
  const int piece = block * kThreads + threadIdx.x;
  const int row = piece / pieces_per_row(prefetch);
  const int offset = piece % pieces_per_row(prefetch) * kPieceBytes;
  if (row >= prefetch.rows) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   prefetch.data + row * prefetch.pitch_bytes + offset),
               "r"(min(kPieceBytes, prefetch.row_bytes - offset)));
#endif
}

__device__ int64_t source_row(const NormPart& part, int64_t token) {
  if (!part.ids) return token;
  return part.ids_are_int64 ? pointer<int64_t>(part.ids)[token] : pointer<int32_t>(part.ids)[token];
}

// Calls use(index, load(index)) for this thread's packs of a row, with several loads in flight.
template <typename Load, typename Use>
__device__ void for_each_pack(int packs, Load load, Use use) {
  for (int first = threadIdx.x; first < packs; first += kThreads * kLoadsInFlight) {
    decltype(load(0)) loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < packs) loaded[i] = load(first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < packs) use(first + i * kThreads, loaded[i]);
    }
  }
}

template <typename Weight, typename T, int kPack, typename Load>
__device__ void scale_row(const NormPart& part, int packs, Load load_input, float inverse_rms,
                          Pack<T, kPack>* output) {
  struct Operands {
    Pack<T, kPack> input;
    Pack<Weight, kPack> weight;
  };
  const auto load = [&](int index) {
    return Operands{load_input(index), pointer<const Pack<Weight, kPack>>(part.weight)[index]};
  };
  for_each_pack(packs, load, [&](int index, const Operands& operands) {
    Pack<T, kPack> scaled;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      float unit = static_cast<float>(operands.input.get(i)) * inverse_rms;
      float scale = static_cast<float>(operands.weight.get(i));
      if (part.unit_offset) scale += 1.0f;
      if (part.cast_first) {
        unit = round_to<T>(unit);
        scale = round_to<Weight>(scale);
      }
      scaled.set(i, static_cast<T>(unit * scale));
    }
    output[index] = scaled;
  });
}

// A block for each token (x) and part (y), then blocks that only prefetch.
template <typename T, int kPack>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    rms_norm_kernel(const __grid_constant__ NormParams p) {
  using Row = Pack<T, kPack>;
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename Reduce::TempStorage reduce_storage;
  __shared__ float inverse_rms;

  if (blockIdx.x >= p.output.rows) {
    if (blockIdx.y == 0) prefetch_piece(p.prefetch, blockIdx.x - p.output.rows);
    return;
  }

  const NormPart& part = p.parts[blockIdx.y];
  const int64_t token = blockIdx.x;
  const int packs = part.input.columns / kPack;

  // The next kernel floods memory with weight loads, so ask for the norm's weight ahead of them.
  if (part.weight && token == 0) {
    prefetch_to_l2(part.weight, part.input.columns * (part.weight_is_fp32 ? 4 : sizeof(T)));
  }
  // In this order: the next kernel counts on everything before this launch having ended.
  wait_for_previous_launch();
  release_next_launch();

  if (token == 0 && blockIdx.y == 0) {
    for (int i = threadIdx.x; i < p.scratch_words; i += kThreads) {
      pointer<uint64_t>(p.scratch)[i] = 0;
    }
  }

  T* output_start = pointer<T>(p.output.data) + token * p.output.row_stride +
                    (blockIdx.y ? p.parts[0].input.columns : 0);
  const int64_t row = source_row(part, token);
  if (row < 0 || row >= part.input.rows) {
    for (int64_t i = threadIdx.x; i < part.input.columns; i += kThreads) {
      output_start[i] = static_cast<T>(nanf(""));
    }
    return;
  }
  Row* output = reinterpret_cast<Row*>(output_start);
  const Row* input =
      reinterpret_cast<const Row*>(pointer<T>(part.input.data) + row * part.input.row_stride);
  const auto load = [&](int index) { return input[index * part.input.column_stride]; };

  if (!part.weight) {
    for_each_pack(packs, load, [&](int index, Row pack) { output[index] = pack; });
    return;
  }

  // First pass: the root mean square.
  float squares = 0.0f;
  for_each_pack(packs, load, [&](int, Row pack) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float value = static_cast<float>(pack.get(i));
      squares += value * value;
    }
  });
  squares = Reduce(reduce_storage).Sum(squares);
  if (threadIdx.x == 0) inverse_rms = rsqrtf(squares / part.input.columns + part.eps);
  __syncthreads();

  // Second pass, from L1: scale and store.
  if (part.weight_is_fp32) {
    scale_row<float>(part, packs, load, inverse_rms, output);
  } else {
    scale_row<T>(part, packs, load, inverse_rms, output);
  }
}

template <typename T>
bool has_vector_rows(const Matrix& matrix) {
  return matrix.data % kVectorBytes == 0 && matrix.column_stride == 1 &&
         matrix.columns % kVectorSize<T> == 0 && matrix.row_stride % kVectorSize<T> == 0;
}

}  // namespace

void rms_norm(const Queue& queue, DType dtype, const std::vector<NormPart>& parts,
              const Matrix& output, Address scratch, int scratch_words, const Prefetch& prefetch) {
  require(!parts.empty() && parts.size() <= kMaxParts, "rms_norm takes one or two parts");
  const NormParams params{{parts.front(), parts.back()}, output, scratch, scratch_words, prefetch};
  const int prefetch_blocks = ceil_div(prefetch.rows * pieces_per_row(prefetch), kThreads);
  const LaunchShape shape{dim3(output.rows + prefetch_blocks, parts.size()), kThreads};
  select_device(queue.device);
  dispatch_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    bool vectors = has_vector_rows<T>(output);
    for (const NormPart& part : parts) {
      vectors = vectors && has_vector_rows<T>(part.input) && part.weight % kVectorBytes == 0;
    }
    const auto kernel = vectors ? rms_norm_kernel<T, kVectorSize<T>> : rms_norm_kernel<T, 1>;
    // With another split of L1, the weight stream could not start on the same multiprocessor.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "set the shared-memory carve-out");
    launch(queue, shape, kernel, params);
  });
}

}  // namespace mtp
