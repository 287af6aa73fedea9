// A step through a Gated DeltaNet layer that leaves the state as it is. One kernel convolves and
// normalises each channel once, while the next is already loading the state.
//
// Write M(i, j) for the decay from token j to its descendant i, and D(i) for that from the state S.
//   u(i) = beta(i) (v(i) - D(i) S' k(i) - the sum over ancestors j of M(i, j) k(i).k(j) u(j))
//   o(i) = D(i) S' q(i) + the sum over i and its ancestors j of M(i, j) q(i).k(j) u(j)
#include "recurrent/mixing.cuh"

namespace mtp {
namespace {

constexpr float kQueryScale = 0.08838834764831845f;  // 1 / sqrt(kDeltaHead)
constexpr int kChunk = kTilesAcross;                 // tokens at a time, one for each warp
constexpr int kThreads = kChunk * kWarpSize;

struct DeltaParams {
  DeltaStep step;
  DeltaWeights weights;
  DeltaPools pools;
  DeltaSizes sizes;
  int key_heads;

  // Returns -1 for a token that follows the state directly.
  __device__ int parent(int64_t request, int token) const {
    const int64_t parent = step.parents.data ? read(step.parents, request, token) : token - 1;
    return within(parent, token) ? parent : -1;
  }
  __device__ float* mixed(int64_t request, int token) const {
    return pointer<float>(step.mixed) + (request * step.tokens + token) * sizes.channels;
  }
  // Both the gates and the output have a row for each token and value head.
  __device__ int64_t head_row(int64_t request, int token, int head) const {
    return (request * step.tokens + token) * sizes.value_heads + head;
  }
};

// There is a warp for each head of each token. The heads are the queries, keys and values in turn.
template <typename T, typename Weight>
__global__ void __launch_bounds__(kItemThreads)
    gated_delta_mix_kernel(const __grid_constant__ DeltaParams p) {
  const int heads = p.sizes.channels / kDeltaHead;
  const int head = blockIdx.y * kItemWarps + threadIdx.x / kWarpSize;
  const int token = blockIdx.x % p.step.tokens;
  const int64_t request = blockIdx.x / p.step.tokens;
  // The next kernel reads the state before its own wait, so this order matters.
  wait_for_previous_launch();
  release_next_launch();
  const int64_t slot = read(p.step.slots, request);
  if (head >= heads || !within(slot, p.sizes.slots)) return;

  // A negative source counts back from the end of the convolution's state.
  Channels<T> inputs[kDeltaTaps];
  int source = token;
#pragma unroll
  for (int tap = kHistory; tap >= 0; --tap) {
    T* row = source >= 0 ? row_of<T>(p.step.qkv, request, source)
                         : row_of<T>(p.pools.conv_state, slot, kHistory + source);
    inputs[tap] = lane_channels(row, head);
    if (tap > 0) source = source >= 0 ? p.parent(request, source) : source - 1;
  }

  Quad mixed = Filter<Weight>(p.weights, head).activate(inputs);
  if (const int value_head = head - 2 * p.key_heads; value_head < 0) {
    normalize(mixed, head < p.key_heads ? kQueryScale : 1.0f);
  } else if (lane() == 0) {
    pointer<Gates>(p.step.gates)[p.head_row(request, token, value_head)] =
        gates_of(p.weights, row_of<T>(p.step.a, request, token),
                 row_of<T>(p.step.b, request, token), value_head);
  }
  lane_channels(p.mixed(request, token), head) = mixed;
  lane_channels(row_of<T>(p.pools.conv_inputs, slot, token), head) = inputs[kHistory];
}

// Whatever is computed for a token's key is computed for its query too.
struct alignas(8) Probed {
  float k;
  float q;

  __device__ void add(const Probed& weights, float value) {
    k += weights.k * value;
    q += weights.q * value;
  }
};

// The block's columns of u follow this, as [tokens, kTileSide].
struct Shared {
  Quad keys[kChunk][kWarpSize];
  Quad queries[kChunk][kWarpSize];
  Probed recalled[kChunk][kTilesAcross][kTileSide];  // by token, row tile and column
  float decays[kDeltaMaxTokens];
  int parents[kDeltaMaxTokens];
};

// A warp's tile of the state. The warps of a block lie one below the other.
struct StateTile {
  static constexpr int kQuads = kTileSide / kQuad;
  float rows[kTileSide];

  __device__ float dot(const Quad* probe) const {
    float sum = 0.0f;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Quad values = probe[quad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sum += rows[quad * kQuad + i] * values.get(i);
    }
    return sum;
  }

  __device__ void fold(float decay, const Quad* key, float u) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Quad values = key[quad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i)
        rows[quad * kQuad + i] = rows[quad * kQuad + i] * decay + values.get(i) * u;
    }
  }
};

// Before the wait, L1 may still hold what an earlier kernel read, so the load passes it by.
__device__ int64_t read_early(const Ids& ids, int64_t row) {
  const int64_t at = row * ids.row_stride;
  return ids.is_int64 ? __ldcg(pointer<long long>(ids.data) + at)
                      : __ldcg(pointer<int>(ids.data) + at);
}

// There is a block for each kTileSide value columns of each head of each request.
// A token reads only its ancestors' values, so no other token's NaN can reach it.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    gated_delta_kernel(const __grid_constant__ DeltaParams p) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  auto* us = reinterpret_cast<float (*)[kTileSide]>(&shared + 1);
  const int warp = threadIdx.x / kWarpSize, tokens = p.step.tokens;
  const int column_tile = blockIdx.x % kTilesAcross, column = column_tile * kTileSide + lane();
  const int head = blockIdx.x / kTilesAcross % p.sizes.value_heads;
  const int64_t request = blockIdx.x / kTilesAcross / p.sizes.value_heads;
  const int query_head = head / (p.sizes.value_heads / p.key_heads);
  const int key_head = p.key_heads + query_head, value_head = 2 * p.key_heads + head;
  const auto output = [&](int token) -> T& {
    return pointer<T>(p.step.output)[p.head_row(request, token, head) * kDeltaHead + column];
  };

  // The launch before this one has waited for all earlier work, and writes neither of these.
  const int64_t slot = read_early(p.step.slots, request);
  const bool is_live = within(slot, p.sizes.slots);
  StateTile state;
  if (is_live) {
    const float* top = tile_column(p.pools.state, slot, head, warp, column_tile);
#pragma unroll
    for (int row = 0; row < kTileSide; ++row) state.rows[row] = __ldcg(top + row * kDeltaHead);
  }
  wait_for_previous_launch();
  release_next_launch();
  if (!is_live) {
    for (int token = warp; token < tokens; token += kChunk) output(token) = static_cast<T>(0.0f);
    return;
  }

  // A chain folds each chunk into its registers, or its cost would grow with the square of T.
  const bool is_chain = !p.step.parents.data;
  const int first_quad = warp * StateTile::kQuads;
  for (int first = 0; first < tokens; first += kChunk) {
    // A warp past the last token repeats that one, and keeps its results to itself.
    const bool is_real = first + warp < tokens;
    const int token = min(first + warp, tokens - 1);
    float* mixed = p.mixed(request, token);
    const Quad key = lane_channels(mixed, key_head), query = lane_channels(mixed, query_head);
    const float value = mixed[value_head * kDeltaHead + column];
    const float recorded_key = mixed[key_head * kDeltaHead + column];
    const Gates gates = pointer<Gates>(p.step.gates)[p.head_row(request, token, head)];
    int ancestor = is_chain && token == first ? -1 : p.parent(request, token);
    float decay = expf(gates.g);
    shared.keys[warp][lane()] = key;
    shared.queries[warp][lane()] = query;
    if (is_real && lane() == 0) {
      shared.decays[token] = decay;
      shared.parents[token] = ancestor;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      shared.recalled[i][warp][lane()] = {state.dot(&shared.keys[i][first_quad]),
                                          state.dot(&shared.queries[i][first_quad])};
    }

    // Climb to the root. The ancestors in this chunk have no u yet, so their weights are kept.
    const auto climb = [&](const Quad& ancestor_key) {
      const Probed weights{warp_dot(key, ancestor_key) * decay,
                           warp_dot(query, ancestor_key) * decay};
      decay *= shared.decays[ancestor];
      ancestor = shared.parents[ancestor];
      return weights;
    };
    bool descends[kChunk] = {};
    Probed weights[kChunk] = {};
#pragma unroll
    for (int i = kChunk - 2; i >= 0; --i) {
      descends[i] = ancestor == first + i;
      if (descends[i]) weights[i] = climb(Quad(shared.keys[i][lane()]));
    }
    Probed sums{};
    while (ancestor >= 0) {
      const float ancestor_u = us[ancestor][lane()];
      sums.add(climb(Quad(lane_channels(p.mixed(request, ancestor), key_head))), ancestor_u);
    }
    const float own_weight = warp_dot(query, key);
    __syncthreads();

#pragma unroll
    for (int tile = 0; tile < kTilesAcross; ++tile)
      sums.add(shared.recalled[warp][tile][lane()], decay);
    float u = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i == warp && is_real) us[token][lane()] = u = gates.beta * (value - sums.k);
      __syncthreads();
      if (descends[i]) sums.add(weights[i], us[first + i][lane()]);
    }

    if (is_real) {
      output(token) = static_cast<T>(sums.q + own_weight * u);
      float* record = row_of<float>(p.pools.updates, slot, token) + head * kRecordSize;
      record[column] = recorded_key;
      record[kRecordU + column] = u;
      if (column == 0) record[kRecordG] = gates.g;
    }
    if (is_chain && first + kChunk < tokens) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        state.fold(shared.decays[first + i], &shared.keys[i][first_quad], us[first + i][lane()]);
      __syncthreads();
    }
  }
}

}  // namespace

void gated_delta(const CudaStream& stream, DType dtype, const DeltaStep& step,
                 const DeltaWeights& weights, const DeltaPools& pools, const DeltaSizes& sizes) {
  require(step.tokens <= kDeltaMaxTokens, "gated_delta takes at most 256 tokens a request");
  const int heads = sizes.channels / kDeltaHead;
  const DeltaParams params{step, weights, pools, sizes, (heads - sizes.value_heads) / 2};
  const int64_t requests = step.slots.rows;
  const dim3 mix_grid(requests * step.tokens, ceil_div(heads, kItemWarps));
  const dim3 grid(requests * sizes.value_heads * kTilesAcross);
  const int shared_bytes = sizeof(Shared) + step.tokens * kTileSide * sizeof(float);
  dispatch_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    launch(stream, {mix_grid, kItemThreads},
           weights.conv.dtype == DType::kFloat32 ? gated_delta_mix_kernel<T, float>
                                                 : gated_delta_mix_kernel<T, T>,
           params);
    launch(stream, {grid, kThreads, shared_bytes}, gated_delta_kernel<T>, params);
  });
}

}  // namespace mtp
