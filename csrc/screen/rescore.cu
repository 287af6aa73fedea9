// The exact logits of the survivors. Their rows are gathered into slabs and multiplied by the
// weight stream's own routines, so each logit has the bits that the unscreened head would give it.
#include <algorithm>

#include "head/leaders.cuh"
#include "screen/survivors.cuh"
#include "weight_stream/hopper_loop.cuh"
#include "weight_stream/portable_loop.cuh"

namespace mtp::screen {
namespace {

constexpr int kGroups = 4;
constexpr int kThreads = kGroups * kGroupThreads;
// The first group only multiplies: with few survivors, its chain of products is the longest path.
constexpr int kLoadingThreads = kThreads - kGroupThreads;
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

  int waves;
  int tile_rows;
  int slab_bytes;
  int slabs;
  int slabs_per_stage;
  int steps;

  __device__ Gather(int count, int depth, int stage_bytes) {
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

// With zeros in place of the source unless it is `present`. The hint fetches the next slab as well.
__device__ void copy_vector(uint32_t target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? kVectorBytes : 0)
               : "memory");
}

// Eight threads copy one row of a slab.
template <typename T, int kTokens>
__device__ void load_stage(uint32_t stage, const Product& product, const Survivors& survivors,
                           const Gather<T, kTokens>& gather, int wave, int step) {
  const int first = wave * gather.tile_rows;
  const int rows = min(gather.tile_rows, survivors.count() - first);
  const int all_rows = rows + product.activations.rows;
  const int lines = all_rows * gather.slabs_in(step);
  const int vector = threadIdx.x % kVectorsPerRow;
  for (int line = (threadIdx.x - kGroupThreads) / kVectorsPerRow; line < lines;
       line += kLoadingThreads / kVectorsPerRow) {
    const int slab = line < all_rows ? 0 : line / all_rows;
    const int index = line - slab * all_rows;
    const bool is_weight = index < rows;
    const T* source = is_weight ? pointer<T>(product.weight.data) +
                                      survivors.row(first + index) * product.weight.row_stride
                                : pointer<T>(product.activations.data) +
                                      (index - rows) * product.activations.row_stride;
    const int column =
        ((step * gather.slabs_per_stage + slab) * kVectorsPerRow + vector) * kVectorSize<T>;
    const bool present = column < product.weight.columns;
    const int slab_row = is_weight ? index : gather.tile_rows + index - rows;
    copy_vector(stage + slab * gather.slab_bytes + slab_offset(slab_row, vector),
                source + (present ? column : 0), present);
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
    hopper::pin(sums);
#pragma unroll 1
    for (int index = 0; index < slabs; ++index) {
      const uint64_t slab =
          hopper::slab_descriptor(shared_address(stage) + index * gather.slab_bytes);
      hopper::multiply_slab<T>(sums, hopper::skip_bytes(slab, first_row * kSlabBytes),
                               hopper::skip_bytes(slab, tokens_offset));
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

// Raises `winners`, a key for each of this thread's slots, with a tile's logits.
template <typename T, int kTokens>
__device__ void offer_tile(TileSums<kTokens>& sums, const Bias<T>& bias, const Survivors& survivors,
                           int first, int end, ArgmaxKey* winners) {
  using Sums = TileSums<kTokens>;
#pragma unroll
  for (int half = 0; half < Sums::kHalves; ++half) {
    const int index = first + Sums::row(half);
    if (index >= end) continue;
    const int row = survivors.row(index);
    const uint32_t token_bits = survivors.token_bits(index);
    const float row_bias = bias.of_row(row);
#pragma unroll
    for (int slot = 0; slot < Sums::kSlots; ++slot) {
      if (!(token_bits & Survivors::bit_of(Sums::token(slot)))) continue;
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
    if (threadIdx.x >= kGroupThreads && load < gather.waves * gather.steps) {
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
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
      if constexpr (kHopper) hopper::publish_shared_writes();
#endif
      __syncthreads();
      start_load(load + kStages - 1);
      multiply_stage<T, kTokens, kHopper>(sums, stage_of(load), gather, step);
    }
    const int first = wave * gather.tile_rows;
    offer_tile(sums, p.bias, survivors, first, min(first + gather.tile_rows, count), winners);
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
  survivors.clear();
  wait_for_previous_launch();

  survivors.find(p.screen);
  ArgmaxKey winners[TileSums<kTokens>::kSlots] = {};
  rescore_list<T, kTokens, kHopper>(p, ring, survivors, winners);
  release_next_launch();
  const ArgmaxKey key = max_over_block<kTokens>(kThreads, reinterpret_cast<ArgmaxKey*>(ring),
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
