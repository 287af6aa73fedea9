// The exact logits of the survivors. Their rows are gathered into slabs and multiplied by the
// weight stream's own routines, so each logit has the bits that the unscreened head would give it.
#include <algorithm>

#include "head/leaders.cuh"
#include "screen/survivors.cuh"
#include "weight_stream/hopper_loop.cuh"
#include "weight_stream/portable_loop.cuh"

namespace mtp::screen {
namespace {

// The first groups multiply, and the others load.
constexpr int kGroups = 2;
constexpr int kMultiplyingThreads = kGroups * kGroupThreads;
constexpr int kLoadingThreads = 256;
constexpr int kThreads = kMultiplyingThreads + kLoadingThreads;
constexpr int kStages = 4;
// So that the launch before this one can run on the same multiprocessor.
constexpr int kMaxRegisters = 96;
constexpr int kSpareSharedBytes = 4096;

template <typename T>
struct RescoreParams {
  Product product;
  Bias<T> bias;
  Screen screen;
  HeadOutputs outputs;
  int stage_bytes;
};

// Equal tiles over a block's list. The lower they are, the more of the depth a stage holds.
template <typename T, int kTokens>
struct Gather {
  static constexpr int kSlabColumns = kSlabBytes / sizeof(T);

  int count;
  int waves;
  int tile_rows;
  int slab_bytes;
  int slabs;
  int slabs_per_stage;
  int steps;

  __device__ Gather(int count, int depth, int stage_bytes) : count(count) {
    const int room = (stage_bytes / kSlabBytes - kTokens) / kWarpRows * kWarpRows;
    waves = ceil_div(count, min(room, kGroups * kGroupRows));
    tile_rows = ceil_div(count, waves * kWarpRows) * kWarpRows;
    slab_bytes = (tile_rows + kTokens) * kSlabBytes;
    slabs = ceil_div(depth, kSlabColumns);
    slabs_per_stage = stage_bytes / slab_bytes;
    steps = ceil_div(slabs, slabs_per_stage);
  }

  __device__ int slabs_in(int step) const {
    return min(slabs_per_stage, slabs - step * slabs_per_stage);
  }
};

// With zeros in place of the source unless it is `present`.
__device__ void copy_vector(uint32_t target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? kVectorBytes : 0)
               : "memory");
}

// Eight threads copy one row, through all of the stage's slabs.
template <typename T, int kTokens>
__device__ void load_stage(uint32_t stage, const Product& product, const Survivors& survivors,
                           const Gather<T, kTokens>& gather, int wave, int step) {
  constexpr int kSlabColumns = Gather<T, kTokens>::kSlabColumns;
  constexpr int kRowsAtOnce = kLoadingThreads / kVectorsPerRow;
  const int vector = threadIdx.x % kVectorsPerRow;
  const int column = step * gather.slabs_per_stage * kSlabColumns + vector * kVectorSize<T>;
  const int slabs = gather.slabs_in(step);
  // Only a row's last slab can reach past its end.
  const bool ends_inside = column + (slabs - 1) * kSlabColumns < product.weight.columns;
  const auto copy_row = [&](const Matrix& matrix, int row, int slab_row) {
    const T* start = pointer<T>(matrix.data) + row * matrix.row_stride;
    const T* source = start + column;
    uint32_t target = stage + slab_offset(slab_row, vector);
#pragma unroll 1
    for (int slab = 1; slab < slabs; ++slab, source += kSlabColumns, target += gather.slab_bytes) {
      copy_vector(target, source, true);
    }
    copy_vector(target, ends_inside ? source : start, ends_inside);
  };

  const int own = (threadIdx.x - kMultiplyingThreads) / kVectorsPerRow;
  const int first = wave * gather.tile_rows;
  const int rows = min(gather.tile_rows, gather.count - first);
  for (int index = own; index < rows; index += kRowsAtOnce) {
    copy_row(product.weight, survivors.row(first + index), index);
  }
  // From the other end, whose threads are idle when there are few rows.
  for (int token = kRowsAtOnce - 1 - own; token < product.activations.rows; token += kRowsAtOnce) {
    if (survivors.any_of(token)) copy_row(product.activations, token, gather.tile_rows + token);
  }
}

// A group reads 64 rows even of a lower tile. What lies past it gives sums that nobody uses.
template <typename T, int kTokens, bool kHopper>
__device__ void multiply_stage(TileSums<kTokens>& sums, const uint8_t* stage,
                               const Gather<T, kTokens>& gather, int step) {
  const int tokens_offset = gather.tile_rows * kSlabBytes;
  const int warp = hopper::first_thread_of_warp() / kWarpSize;
  const int slabs = gather.slabs_in(step);
  if constexpr (kHopper) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const int first_row = warp * kWarpRows / kGroupRows * kGroupRows;
    if (first_row >= gather.tile_rows) return;
    const uint64_t first_slab = hopper::slab_descriptor(shared_address(stage));
    uint64_t weights = hopper::skip_bytes(first_slab, first_row * kSlabBytes);
    uint64_t activations = hopper::skip_bytes(first_slab, tokens_offset);
    // Here rather than in the loading threads, where it would wait for all loads in flight.
    hopper::publish_shared_writes();
    hopper::pin(sums);
#pragma unroll 4
    for (int index = 0; index < slabs; ++index) {
      hopper::multiply_slab<T>(sums, weights, activations);
      weights = hopper::skip_bytes(weights, gather.slab_bytes);
      activations = hopper::skip_bytes(activations, gather.slab_bytes);
    }
    hopper::await_products();
    hopper::pin(sums);
#else
    __trap();
#endif
  } else if (warp * kWarpRows < gather.tile_rows) {
    for (int index = 0; index < slabs; ++index) {
      const uint8_t* slab = stage + index * gather.slab_bytes;
      portable::multiply_slab<T>(sums, slab, slab + tokens_offset);
    }
  }
}

// Raises `winners`, a key for each of this thread's slots, with a tile's logits. A row counts
// only for the tokens that it survived for, so a guess does not depend on the rest of the batch.
template <typename T, int kTokens>
__device__ void offer_tile(TileSums<kTokens>& sums, const Bias<T>& bias, const Survivors& survivors,
                           int first, int end, int tokens, ArgmaxKey* winners) {
  using Sums = TileSums<kTokens>;
#pragma unroll
  for (int half = 0; half < Sums::kHalves; ++half) {
    const int index = first + Sums::row(half);
    if (index >= end) continue;
    const int row = survivors.row(index);
    const float row_bias = bias.of_row(row);
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      if (Sums::token(slot) >= tokens || !survivors.is_for(index, Sums::token(slot))) continue;
      const T logit = bias.add(sums.at(half, slot), row_bias);
      winners[slot] = max(winners[slot], make_key(rank_of(logit), row));
    }
  }
}

template <typename T, int kTokens, bool kHopper>
__device__ void rescore_list(const RescoreParams<T>& p, uint8_t* ring, const Survivors& survivors,
                             ArgmaxKey* winners) {
  const int count = __shfl_sync(kFullWarp, survivors.count(), 0);  // as a uniform value
  if (count == 0) return;
  const Gather<T, kTokens> gather(count, p.product.weight.columns, p.stage_bytes);
  const auto stage_of = [&](int load) { return ring + load % kStages * p.stage_bytes; };
  // Commits even when there is nothing left, so that waiting can count groups.
  const auto start_load = [&](int load) {
    if (threadIdx.x >= kMultiplyingThreads && load < gather.waves * gather.steps) {
      load_stage(shared_address(stage_of(load)), p.product, survivors, gather, load / gather.steps,
                 load % gather.steps);
    }
    __pipeline_commit();
  };

  for (int load = 0; load < kStages - 1; ++load) start_load(load);
  for (int wave = 0, load = 0; wave < gather.waves; ++wave) {
    TileSums<kTokens> sums{};
    for (int step = 0; step < gather.steps; ++step, ++load) {
      // After this barrier the stage is complete, and everyone has left the one before it.
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      start_load(load + kStages - 1);
      multiply_stage<T, kTokens, kHopper>(sums, stage_of(load), gather, step);
    }
    const int first = wave * gather.tile_rows;
    offer_tile(sums, p.bias, survivors, first, min(first + gather.tile_rows, count),
               p.product.activations.rows, winners);
  }
}

// Shared memory: the ring, then the list, which is longer than a group can read past the ring.
static_assert(sizeof(Survivors) >= kGroupRows * kSlabBytes);

template <typename T, int kTokens, bool kHopper>
__global__ void __maxnreg__(kMaxRegisters)
    rescore_kernel(const __grid_constant__ RescoreParams<T> p) {
  extern __shared__ uint8_t unaligned[];
  uint8_t* ring = unaligned + -shared_address(unaligned) % hopper::kSwizzleAlignment;
  Survivors& survivors = *reinterpret_cast<Survivors*>(ring + kStages * p.stage_bytes);

  survivors.find(p.screen);
  ArgmaxKey winners[TileSums<kTokens>::kSlots] = {};
  rescore_list<T, kTokens, kHopper>(p, ring, survivors, winners);
  release_next_launch();
  const ArgmaxKey key =
      max_over_block<kTokens>(kMultiplyingThreads, reinterpret_cast<ArgmaxKey*>(ring),
                              [&](int slot) { return winners[slot]; });
  merge_winners<T>(key, p.product.activations.rows, gridDim.x, p.outputs);
}

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "read a property of the device");
  return value;
}

template <typename T>
auto choose_kernel(bool hopper, int tokens) {
  require(tokens <= (hopper ? kMaxTokens : 32), "there are too many tokens to rescore");
  if (!hopper) return rescore_kernel<T, 32, false>;
  if (tokens <= 16) return rescore_kernel<T, 16, true>;
  return tokens <= 32 ? rescore_kernel<T, 32, true> : rescore_kernel<T, 64, true>;
}

}  // namespace

void rescore(const Queue& queue, const Product& product, const Screen& screen, bool hopper,
             const HeadOutputs& outputs) {
  constexpr int kFixedBytes = hopper::kSwizzleAlignment + sizeof(Survivors);
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device) -
                   kFixedBytes - kSpareSharedBytes;
  const int stage_bytes = room / kStages / hopper::kSwizzleAlignment * hopper::kSwizzleAlignment;
  const int rows = product.weight.rows;
  const int blocks = std::clamp(device_attribute(cudaDevAttrMultiProcessorCount, queue.device),
                                ceil_div(rows, kShareRows), ceil_div(rows, kRunRows));
  dispatch_16_bits(product.dtype, [&](auto element) {
    using T = decltype(element);
    launch(queue, {dim3(blocks), kThreads, kFixedBytes + kStages * stage_bytes},
           choose_kernel<T>(hopper, product.activations.rows),
           RescoreParams<T>{product, Bias<T>(product), screen, outputs, stage_bytes});
  });
}

}  // namespace mtp::screen
