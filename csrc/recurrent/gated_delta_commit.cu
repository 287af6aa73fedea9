// Folds the accepted tokens' records into the states, in every layer at once.
#include "recurrent/state_tile.cuh"

namespace mtp {
namespace {

constexpr int kHeadTiles = kTilesAcross * kTilesAcross;
// This many fit in a launch's 4 KB of arguments. More layers take more launches.
constexpr int kMaxLayers = 112;

struct LayerData {
  Address state;
  Address conv_state;
  Address updates;
  Address conv_inputs;
};

struct CommitParams {
  Ids slots;
  Ids counts;
  Ids nodes;
  DeltaSizes sizes;
  int request_blocks;
  DeltaPools layout;  // The layers of a launch share these strides.
  LayerData layers[kMaxLayers];

  __device__ int64_t node(int64_t request, int64_t place) const {
    return nodes.data ? read(nodes, request, place) : place;
  }

  // A path ends early at a token that has no record.
  __device__ int64_t path_length(int64_t request) const {
    const int64_t most = min(read(counts, request), nodes.data ? nodes.columns : sizes.records);
    int64_t length = 0;
    while (length < most && within(node(request, length), sizes.records)) ++length;
    return length;
  }
};
static_assert(sizeof(CommitParams) <= 4096);

struct Path {
  int64_t request;
  int64_t slot;
  int64_t length;
};

__device__ Stack at(Address data, const Stack& layout) {
  return {data, layout.stride, layout.row_stride};
}

__device__ void fold_tile(const CommitParams& p, const LayerData& layer, const Path& path,
                          int tile) {
  const int head = tile / kHeadTiles;
  const int row_tile = tile % kHeadTiles / kTilesAcross, column_tile = tile % kTilesAcross;
  float* top = tile_column(at(layer.state, p.layout.state), path.slot, head, row_tile, column_tile);
  float rows[kTileSide];
#pragma unroll
  for (int row = 0; row < kTileSide; ++row) rows[row] = top[row * kDeltaHead];

  const Stack updates = at(layer.updates, p.layout.updates);
  for (int64_t place = 0; place < path.length; ++place) {
    const float* record =
        row_of<float>(updates, path.slot, p.node(path.request, place)) + head * kRecordSize;
    const float key = record[row_tile * kTileSide + lane()];
    const float u = record[kRecordU + column_tile * kTileSide + lane()];
    const float decay = expf(record[kRecordG]);
#pragma unroll
    for (int row = 0; row < kTileSide; ++row)
      rows[row] = rows[row] * decay + __shfl_sync(kFullWarp, key, row) * u;
  }
#pragma unroll
  for (int row = 0; row < kTileSide; ++row) top[row * kDeltaHead] = rows[row];
}

// A lane owns its channels, and reads all that it keeps before it writes any.
template <typename T>
__device__ void shift_history(const CommitParams& p, const LayerData& layer, const Path& path,
                              int head) {
  const Stack history = at(layer.conv_state, p.layout.conv_state);
  const Stack inputs = at(layer.conv_inputs, p.layout.conv_inputs);
  Channels<T> kept[kHistory];
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int64_t place = path.length + i - kHistory;
    T* row = place >= 0 ? row_of<T>(inputs, path.slot, p.node(path.request, place))
                        : row_of<T>(history, path.slot, kHistory + place);
    kept[i] = lane_channels(row, head);
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i)
    lane_channels(row_of<T>(history, path.slot, i), head) = kept[i];
}

// For each request (x) and layer (y), there is a warp for each tile of the state, and then one for
// each head of channels.
template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    gated_delta_commit_kernel(const __grid_constant__ CommitParams p) {
  const int64_t request = blockIdx.x / p.request_blocks;
  const int item = blockIdx.x % p.request_blocks * kItemWarps + threadIdx.x / kWarpSize;
  wait_for_previous_launch();
  release_next_launch();
  const Path path{request, read(p.slots, request), p.path_length(request)};
  if (!within(path.slot, p.sizes.slots) || path.length == 0) return;
  const int tiles = p.sizes.value_heads * kHeadTiles;
  if (item < tiles) {
    fold_tile(p, p.layers[blockIdx.y], path, item);
  } else if (item - tiles < p.sizes.channels / kDeltaHead) {
    shift_history<T>(p, p.layers[blockIdx.y], path, item - tiles);
  }
}

bool have_same_strides(const DeltaPools& left, const DeltaPools& right) {
  const auto same = [](const Stack& one, const Stack& other) {
    return one.stride == other.stride && one.row_stride == other.row_stride;
  };
  return same(left.state, right.state) && same(left.conv_state, right.conv_state) &&
         same(left.updates, right.updates) && same(left.conv_inputs, right.conv_inputs);
}

}  // namespace

void gated_delta_commit(const CudaStream& stream, DType dtype,
                        const std::vector<DeltaPools>& layers, const DeltaSizes& sizes,
                        const Ids& slots, const Ids& counts, const Ids& nodes) {
  const int request_blocks =
      ceil_div(sizes.value_heads * kHeadTiles + sizes.channels / kDeltaHead, kItemWarps);
  require(slots.rows * request_blocks <= INT32_MAX, "gated_delta_commit has too many requests");
  for (size_t next = 0; next < layers.size();) {
    CommitParams params{slots, counts, nodes, sizes, request_blocks, layers[next]};
    int count = 0;
    for (; next < layers.size() && count < kMaxLayers; ++next, ++count) {
      const DeltaPools& layer = layers[next];
      if (!have_same_strides(layer, params.layout)) break;
      params.layers[count] = {layer.state.data, layer.conv_state.data, layer.updates.data,
                              layer.conv_inputs.data};
    }
    dispatch_dtype(dtype, [&](auto element) {
      launch(stream, {dim3(slots.rows * request_blocks, count), kItemThreads},
             gated_delta_commit_kernel<decltype(element)>, params);
    });
  }
}

}  // namespace mtp
