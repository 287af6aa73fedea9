// A router in two launches: its logits, and then each token's choice of experts.
#include "common/argmax_key.cuh"
#include "common/mma.cuh"
#include "common/warp.cuh"
#include "experts/experts.h"

namespace mtp {
namespace {

constexpr int kTileRows = 16, kTileTokens = 8, kRowLanes = 4;
constexpr int kLogitWarps = 16;
constexpr int kMaxExperts = 1024;  // This is mirrored in mtp_ops/ops/experts/route_tokens.py.

// A block has 16 experts (x) by 8 tokens (y), and its warps share K. A dot product does not mind
// the order of its terms, so each lane takes whichever 16 bytes are adjacent.
template <typename T>
__global__ void __launch_bounds__(kLogitWarps* kWarpSize)
    router_logits_kernel(const Matrix activations, const Matrix weight, Address shared_gate,
                         float* logits) {
  constexpr int kLoads = 4, kStride = kLogitWarps * kRowLanes;
  __shared__ float parts[kLogitWarps][kTileTokens][kTileRows];
  const int warp = threadIdx.x / kWarpSize, own = lane() / kRowLanes;
  const int rows = weight.rows + (shared_gate != 0), vectors = weight.columns / kVectorSize<T>;
  const auto row_of = [](const Matrix& matrix, int64_t row) {
    row = min(row, matrix.rows - 1);
    return reinterpret_cast<const uint4*>(pointer<T>(matrix.data) + row * matrix.row_stride);
  };
  const auto expert = [&](int row) {
    return shared_gate && row == weight.rows ? pointer<uint4>(shared_gate) : row_of(weight, row);
  };
  const uint4* sources[] = {expert(blockIdx.x * kTileRows + own),
                            expert(blockIdx.x * kTileRows + own + 8),
                            row_of(activations, blockIdx.y * kTileTokens + own)};
  wait_for_previous_launch();
  release_next_launch();

  float sums[4] = {};
  for (int first = warp * kRowLanes; first < vectors; first += kLoads * kStride) {
    uint4 runs[kLoads][3];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = first + i * kStride + lane() % kRowLanes;
#pragma unroll
      for (int j = 0; j < 3; ++j) runs[i][j] = vector < vectors ? sources[j][vector] : uint4{};
    }
#pragma unroll
    for (const auto& run : runs) {
      const uint4 &upper = run[0], &lower = run[1], &token = run[2];
      mma_16x8x16<T>(sums, {upper.x, lower.x, upper.y, lower.y}, token.x, token.y);
      mma_16x8x16<T>(sums, {upper.z, lower.z, upper.w, lower.w}, token.z, token.w);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    parts[warp][lane() % kRowLanes * 2 + i % 2][own + i / 2 * 8] = sums[i];
  __syncthreads();

  const int in_tile = threadIdx.x / kTileRows;
  const int token = blockIdx.y * kTileTokens + in_tile;
  const int row = blockIdx.x * kTileRows + threadIdx.x % kTileRows;
  if (in_tile >= kTileTokens || token >= activations.rows || row >= rows) return;
  float sum = 0.0f;
#pragma unroll
  for (const auto& part : parts) sum += part[in_tile][threadIdx.x % kTileRows];
  logits[int64_t{token} * rows + row] = sum;
}

__device__ float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

// Returns how many of the ranks beat number `own`. The lower index wins a tie.
__device__ int place_among(const uint32_t* ranks, int count, int own) {
  const uint32_t rank = ranks[own];
  int place = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) place += ranks[i] > rank || (ranks[i] == rank && i < own);
  return place;
}

// There is a block for each token, and a thread for each expert.
template <typename T>
__global__ void __launch_bounds__(kMaxExperts)
    choose_experts_kernel(const Matrix logits, const Routing routing, int32_t* ids,
                          float* weights) {
  __shared__ uint32_t ranks[kMaxExperts];
  __shared__ float scores[kMaxExperts], values[kMaxExperts];
  __shared__ int chosen[kMaxExperts];
  const int experts = routing.experts, top_k = routing.top_k;
  const bool exists = threadIdx.x < experts;
  const bool has_shared = logits.columns > experts;
  const int expert = exists ? threadIdx.x : 0;
  const float* row = pointer<float>(logits.data) + blockIdx.x * logits.row_stride;
  release_next_launch();
  wait_for_previous_launch();
  const float bias = routing.bias ? pointer<float>(routing.bias)[expert] : 0.0f;
  const float shared_logit = row[logits.columns - 1];

  float score = sigmoid(row[expert]);
  if (routing.is_softmax) {
    // Each warp finds the same sum.
    float top = -INFINITY, mass = 0.0f;
#pragma unroll 8
    for (int i = lane(); i < experts; i += kWarpSize) top = max(top, round_to<T>(row[i]));
    top = warp_max(top);
#pragma unroll 8
    for (int i = lane(); i < experts; i += kWarpSize) mass += expf(round_to<T>(row[i]) - top);
    score = expf(round_to<T>(row[expert]) - top) / warp_sum(mass);
  }

  // A group's score is the sum of its two best.
  float biased = score + bias;
  if (routing.top_groups < routing.groups) {
    const int size = experts / routing.groups;
    if (exists) values[expert] = biased;
    __syncthreads();
    if (threadIdx.x < routing.groups) {
      float best = -INFINITY, second = -INFINITY;
      bool has_nan = false;
#pragma unroll 8
      for (int i = 0; i < size; ++i) {
        const float value = values[threadIdx.x * size + i];
        has_nan |= isnan(value);
        second = max(second, min(best, value));
        best = max(best, value);
      }
      ranks[threadIdx.x] = rank_of(has_nan ? NAN : best + second);
    }
    __syncthreads();
    if (place_among(ranks, routing.groups, expert / size) >= routing.top_groups) biased = -INFINITY;
    __syncthreads();
  }
  if (exists) ranks[expert] = rank_of(biased), scores[expert] = score;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  // One warp takes the best that is left, again and again. A lane looks after every 32nd expert.
  const auto own_best = [&] {
    ArgmaxKey best = 0;
#pragma unroll 8
    for (int i = lane(); i < experts; i += kWarpSize) best = max(best, make_key(ranks[i], i));
    return best;
  };
  ArgmaxKey best = own_best();
  float total = 0.0f;
  for (int place = 0; place < top_k; ++place) {
    const uint32_t rank = best >> 32;
    const bool leads = rank == __reduce_max_sync(kFullWarp, rank);
    const int winner = ~__reduce_max_sync(kFullWarp, leads ? static_cast<uint32_t>(best) : 0);
    total += scores[winner];
    if (winner % kWarpSize == lane()) {
      chosen[place] = winner;
      ranks[winner] = 0;  // No score has this rank.
      best = own_best();
    }
    __syncwarp();
  }

  weights += int64_t{blockIdx.x} * (top_k + has_shared);
  for (int place = lane(); place < top_k; place += kWarpSize) {
    const float own = scores[chosen[place]];
    const float weight = (routing.normalizes ? own / (total + 1e-20f) : own) * routing.scale;
    weights[place] = routing.is_softmax ? round_to<T>(weight) : weight;
    ids[int64_t{blockIdx.x} * top_k + place] = chosen[place];
  }
  if (has_shared && lane() == 0) weights[top_k] = round_to<T>(sigmoid(round_to<T>(shared_logit)));
}

}  // namespace

void router_logits(const CudaStream& stream, DType dtype, const Matrix& activations,
                   const Matrix& weight, Address shared_gate, Address logits) {
  const dim3 grid(ceil_div<int>(weight.rows + (shared_gate != 0), kTileRows),
                  ceil_div<int>(activations.rows, kTileTokens));
  dispatch_16_bits(dtype, [&](auto element) {
    launch(stream, {grid, kLogitWarps * kWarpSize}, router_logits_kernel<decltype(element)>,
           activations, weight, shared_gate, pointer<float>(logits));
  });
}

void choose_experts(const CudaStream& stream, DType dtype, const Matrix& logits,
                    const Routing& routing, Address ids, Address weights) {
  require(routing.experts <= kMaxExperts, "choose_experts takes at most 1024 experts");
  const int threads = ceil_div(routing.experts, kWarpSize) * kWarpSize;
  dispatch_dtype(dtype, [&](auto element) {
    const auto kernel = choose_experts_kernel<decltype(element)>;
    leave_room_for_a_pipeline(stream.device, kernel);
    launch(stream, {dim3(logits.rows), threads}, kernel, logits, routing, pointer<int32_t>(ids),
           pointer<float>(weights));
  });
}

}  // namespace mtp
