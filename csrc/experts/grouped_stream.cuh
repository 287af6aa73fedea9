// The register stream for experts. A block multiplies some rows of one expert by all the tokens
// that chose it. It finds those itself, so no kernel has to sort the pairs first.
//
// Blocks are small and several share a multiprocessor, which evens out their unequal work.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "experts/pairs.cuh"
#include "gemm/register_stream/fragments.cuh"

namespace mtp::registers {

// These are mirrored in mtp_ops/ops/experts/grouped_planning.py. An expert with more tokens is
// read again.
constexpr int kMaxGroupedTokens = 64;
constexpr int kMaxGroupedWarps = 4, kMaxGroupedStages = 4;
// A warp has a tile of the gate and the same one of the up projection, or else two adjacent ones.
constexpr int kGroupedTiles = 2;
// A block searches so many pairs. Further ones have blocks of their own.
constexpr int kRangePairs = 4096;
constexpr int kTokenGroupBytes = kStepKTiles * kMmaTokens * kKTileBytes;

template <typename Weights>
struct GroupedParams {
  Matrix activations;
  Choices choices;
  ExpertWeights weights[kGroupedTiles];
  typename Weights::Layout layout;
  GroupedPlan plan;
  Address output;
  int rows;
  Activation activation;
  bool is_gated;
  // With fewer pairs than experts, the first pair that chose an expert has its blocks.
  bool by_pair;
  int row_blocks;
  int shared_groups;  // The shared expert's tokens are cut into so many tiles.
  int steps;
  int weight_bytes;  // of a stage
  int pass_tokens;   // A token may name an expert twice, so a group can be larger than the batch.
};

struct alignas(kKTileBytes) GroupMemory {
  uint32_t members[kRangePairs / kWarpSize];  // has a bit for each pair of the range
  int result_rows[kMaxGroupedTokens];
  int input_rows[kMaxGroupedTokens];
};

// The tokens that a block multiplies by one expert.
class Group {
 public:
  template <typename Weights>
  __device__ Group(const GroupedParams<Weights>& p, GroupMemory& memory)
      : choices_(p.choices), memory_(memory) {
    const int slot = static_cast<int>(blockIdx.x / p.row_blocks) - p.shared_groups;
    if (slot < 0) {
      const int token = (slot + p.shared_groups) * kMaxGroupedTokens;
      first_ = pair_count(choices_) + token;
      size = min(kMaxGroupedTokens, choices_.tokens - token);
      return;
    }
    expert = p.by_pair ? pointer<int32_t>(choices_.ids)[slot] : slot % choices_.experts;
    // The reduction tells the compiler that the value is uniform, which saves many registers.
    if (p.plan.busiest_first) expert = __reduce_max_sync(kFullWarp, expert_of_rank(slot));
    first_ = p.by_pair ? 0 : slot / choices_.experts * kRangePairs;
    find_members();
    if (!within(expert, choices_.experts) || (p.by_pair && member(0) != slot)) size = 0;
  }

  // Lists the rows of `count` members. The block must then synchronise.
  __device__ void list(int first, int count, bool by_token) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int row = first_ + (expert < 0 ? first + i : member(first + i));
      memory_.result_rows[i] = row;
      memory_.input_rows[i] = by_token ? token_of(choices_, row) : row;
    }
  }

  int expert = -1;
  int size = 0;

 private:
  // A busy expert's blocks take several times as long, and would hold the launch up if they came
  // last. So the experts are ranked by class of size, and those with no token get no rank.
  __device__ int expert_of_rank(int rank) const {
    int* sizes = reinterpret_cast<int*>(&memory_ + 1);  // The pipeline is still idle.
    const int experts = choices_.experts;
    for (int i = threadIdx.x; i < experts; i += blockDim.x) sizes[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pair_count(choices_); pair += blockDim.x) {
      const int chosen = pointer<int32_t>(choices_.ids)[pair];
      if (within(chosen, experts)) atomicAdd(sizes + chosen, 1);
    }
    __syncthreads();
    int most = kRangePairs;
    for (const int above : {kMaxGroupedTokens, 2 * kMmaTokens, 0}) {
      for (int first = 0; first < experts; first += kWarpSize) {
        const int own = first + lane() < experts ? sizes[first + lane()] : 0;
        const uint32_t in_class = __ballot_sync(kFullWarp, own > above && own <= most);
        if (rank < __popc(in_class)) return first + nth_set_bit(in_class, rank);
        rank -= __popc(in_class);
      }
      most = above;
    }
    return experts;
  }

  __device__ static int nth_set_bit(uint32_t bits, int index) {
    for (; index > 0; --index) bits &= bits - 1;
    return __ffs(bits) - 1;
  }

  __device__ void find_members() {
    constexpr int kLoads = 8;  // in flight together
    const int32_t* ids = pointer<int32_t>(choices_.ids) + first_;
    const int pairs = min(pair_count(choices_) - first_, kRangePairs);
    for (int base = threadIdx.x - lane(); base < pairs; base += kLoads * blockDim.x) {
      int chosen[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        chosen[i] = ids[min(static_cast<int>(base + i * blockDim.x) + lane(), pairs - 1)];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int pair = base + i * blockDim.x + lane();
        const uint32_t word = __ballot_sync(kFullWarp, pair < pairs && chosen[i] == expert);
        if (lane() == 0 && pair < pairs) memory_.members[pair / kWarpSize] = word;
      }
    }
    __syncthreads();
    for (int word = lane(); word * kWarpSize < pairs; word += kWarpSize)
      size += __popc(memory_.members[word]);
    size = __reduce_add_sync(kFullWarp, size);
  }

  __device__ int member(int index) const {
    int word = 0;
    for (; index >= __popc(memory_.members[word]); ++word) index -= __popc(memory_.members[word]);
    return word * kWarpSize + nth_set_bit(memory_.members[word], index);
  }

  const Choices& choices_;
  GroupMemory& memory_;
  int first_;
};

// One pass over K, for up to a tile of tokens.
template <typename Weights>
class GroupedPass {
  using T = typename Weights::Element;
  static constexpr int kGroups = kMaxGroupedTokens / kMmaTokens;
  static constexpr int kStepVectors = kStepKTiles * kVectorsPerRow;

 public:
  __device__ GroupedPass(const GroupedParams<Weights>& p, const GroupMemory& memory, int tokens)
      : p_(p), memory_(memory), pipeline_(shared_address(&memory + 1)), tokens_(tokens) {}

  __device__ void multiply(int expert) {
    // A stage has the weights and then the tokens, so a block with few tokens gets more stages.
    const int stage_bytes = p_.weight_bytes + ceil_div(tokens_, kMmaTokens) * kTokenGroupBytes;
    const int stages = min(p_.plan.pipeline_bytes / stage_bytes, kMaxGroupedStages);
    const int warp = threadIdx.x / kWarpSize, ahead = stages - 1;
    const uint32_t own = pipeline_ + warp * kGroupedTiles * p_.layout.step_bytes;
    // A tile past the end is the last one again, and its sums are not stored.
    const auto cursor = [&](int i) {
      return typename Weights::Cursor(p_.layout, weight_of(p_.weights[i], expert, p_.rows),
                                      min(tile(i), (p_.rows - 1) / kTileRows), 0,
                                      own + i * p_.layout.step_bytes);
    };
    typename Weights::Cursor weights[] = {cursor(0), cursor(1)};
    const auto copy_weights = [&](uint32_t stage) {
#pragma unroll
      for (auto& each : weights) each.copy_next(p_.layout, 1, stage);
    };
    const typename Weights::Reader reader(p_.layout, own);

#pragma unroll 1
    for (int step = 0; step < min(ahead, p_.steps); ++step) copy_weights(step * stage_bytes);
    wait_for_previous_launch();
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) {
      if (step < p_.steps) copy_tokens(step, step * stage_bytes);
      commit_copies();
    }

    const uint32_t last_stage = ahead * stage_bytes;
    uint32_t stage = 0, free_stage = last_stage;
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step) {
      await_oldest_copies(stages);
      __syncthreads();
      if (step + ahead < p_.steps) {
        copy_weights(free_stage);
        copy_tokens(step + ahead, free_stage);
      }
      commit_copies();
      const Fragments fragments[] = {reader.load(stage), reader.load(stage + p_.layout.step_bytes)};
      add(fragments, stage);
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + stage_bytes;
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kMmaTokens >= tokens_) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = group * kMmaTokens + lane() % kLanesPerRow * 2 + i % 2;
        if (token >= tokens_) continue;
        T* result = pointer<T>(p_.output) + int64_t{memory_.result_rows[token]} * p_.rows;
        const auto put = [&](int of_tile, T value) {
          const int row = tile(of_tile) * kTileRows + lane_row() + i / 2 * kRowsApart;
          if (row < p_.rows) result[row] = value;
        };
        const float first = sums_[group][0][i], second = sums_[group][1][i];
        put(0, p_.is_gated ? gated<T>(p_.activation, first, second) : static_cast<T>(first));
        if (!p_.is_gated) put(1, static_cast<T>(second));
      }
    }
  }

 private:
  __device__ int tile(int i) const {
    const int warp = blockIdx.x % p_.row_blocks * p_.plan.warps + threadIdx.x / kWarpSize;
    return p_.is_gated ? warp : warp * kGroupedTiles + i;
  }

  __device__ uint32_t tokens_in(uint32_t stage) const {
    return pipeline_ + stage + p_.weight_bytes;
  }

  // Each 8 tokens have their two K-tiles together. A NaN past K would spoil a sum.
  __device__ static int token_offset(int token, int vector) {
    return token / kMmaTokens * kTokenGroupBytes +
           vector / kVectorsPerRow * kMmaTokens * kKTileBytes +
           k_tile_offset(token % kMmaTokens, vector % kVectorsPerRow);
  }

  __device__ void copy_tokens(int step, uint32_t stage) const {
    const Matrix& input = p_.activations;
    const int vector = threadIdx.x % kStepVectors;
    const int column = step * kStepColumns + vector * kVectorSize<T>;
#pragma unroll 2
    for (int i = threadIdx.x / kStepVectors; i < tokens_; i += blockDim.x / kStepVectors) {
      const T* source = pointer<T>(input.data) + memory_.input_rows[i] * input.row_stride + column;
      copy_or_clear_async(tokens_in(stage) + token_offset(i, vector), source,
                          column < input.columns);
    }
  }

  // The sums of tokens past the last are garbage, which reaches no other token.
  __device__ void add(const Fragments (&weights)[kGroupedTiles], uint32_t stage) {
    // Two groups at a time give the tensor cores four sums that do not wait for each other. With an
    // early return, the compiler would merge the branches, and move the sums to local memory.
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      if ((group + 1) * kMmaTokens < tokens_) {
        add_groups<2>(weights, stage, group);
      } else if (group * kMmaTokens < tokens_) {
        add_groups<1>(weights, stage, group);
      }
    }
  }

  template <int kCount>
  __device__ void add_groups(const Fragments (&weights)[kGroupedTiles], uint32_t stage, int first) {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += 2) {
      const int offset = token_offset(lane() % kMmaTokens, 2 * slice + lane() / kMmaTokens);
      uint32_t x[kCount][4];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        load_fragments(x[i], tokens_in(stage) + (first + i) * kTokenGroupBytes + offset);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kCount * kGroupedTiles; ++i) {
          const int group = i / kGroupedTiles, tile = i % kGroupedTiles;
          mma_16x8x16<T>(sums_[first + group][tile], weights[tile].slices[slice + half],
                         x[group][2 * half], x[group][2 * half + 1]);
        }
      }
    }
  }

  const GroupedParams<Weights>& p_;
  const GroupMemory& memory_;
  const uint32_t pipeline_;
  const int tokens_;
  float sums_[kGroups][kGroupedTiles][4] = {};
};

template <typename Weights>
__global__ void __launch_bounds__(kMaxGroupedWarps* kWarpSize, 3)
    grouped_stream_kernel(const __grid_constant__ GroupedParams<Weights> p) {
  extern __shared__ __align__(kKTileBytes) uint8_t shared[];
  GroupMemory& memory = *reinterpret_cast<GroupMemory*>(shared);
  if (!p.plan.starts_early) wait_for_previous_launch();
  release_next_launch();
  const Group group(p, memory);
  for (int first = 0; first < group.size; first += p.pass_tokens) {
    const int tokens = min(group.size - first, p.pass_tokens);
    group.list(first, tokens, p.is_gated);
    __syncthreads();
    GroupedPass<Weights> pass(p, memory, tokens);
    pass.multiply(group.expert);
    pass.store();
    __syncthreads();
  }
  // Even with no work, this launch must not end before the last: the next waits only for this one.
  if (blockIdx.x == 0) wait_for_previous_launch();
}

template <typename Weights>
void launch_grouped(const CudaStream& stream, const GroupedProducts& products,
                    const GroupedPlan& plan, const typename Weights::Layout& layout) {
  const Choices& choices = products.choices;
  const int pairs = pair_count(choices);
  GroupedParams<Weights> p{products.activations,
                           choices,
                           {products.weights.front(), products.weights.back()},
                           layout,
                           plan,
                           products.output,
                           products.rows,
                           products.activation};
  p.is_gated = products.weights.size() > 1;
  p.by_pair = pairs < std::min(choices.experts, kRangePairs);
  p.plan.busiest_first &= !p.by_pair && pairs <= kRangePairs &&
                          choices.experts <= plan.pipeline_bytes / static_cast<int>(sizeof(int));
  p.row_blocks = ceil_div(p.rows, plan.warps * kTileRows * (p.is_gated ? 1 : kGroupedTiles));
  p.shared_groups = choices.has_shared ? ceil_div(choices.tokens, kMaxGroupedTokens) : 0;
  p.steps = ceil_div<int>(p.activations.columns, kStepColumns);
  const int weight_bytes = plan.warps * kGroupedTiles * layout.step_bytes;
  p.weight_bytes = ceil_div(weight_bytes, kKTileBytes) * kKTileBytes;
  p.pass_tokens = std::min(ceil_div(choices.tokens, kMmaTokens) * kMmaTokens, kMaxGroupedTokens);
  const int largest_stage = p.weight_bytes + p.pass_tokens / kMmaTokens * kTokenGroupBytes;
  require(plan.warps <= kMaxGroupedWarps && plan.pipeline_bytes >= 2 * largest_stage,
          "the plan has too many warps, or no room for two stages");
  const int64_t routed =
      p.by_pair ? pairs : int64_t{ceil_div(pairs, kRangePairs)} * choices.experts;
  const int shared_bytes = sizeof(GroupMemory) + plan.pipeline_bytes;
  leave_room_for_a_pipeline(stream.device, grouped_stream_kernel<Weights>);
  launch(stream,
         {dim3((p.shared_groups + routed) * p.row_blocks), plan.warps * kWarpSize, shared_bytes},
         grouped_stream_kernel<Weights>, p);
}

}  // namespace mtp::registers
