// Moves the accepted nodes' cache entries together, in every layer at once.
#include <algorithm>
#include <cstring>

#include "tree/links.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;
// This many fit in a launch's 4 KB of arguments. More caches take more launches.
constexpr int kMaxCaches = 320;
constexpr int kMaxLayouts = 8;

struct CompactParams {
  Ids table;
  Ids past_lens;
  Ids nodes;
  CacheLayout layouts[kMaxLayouts];
  Address caches[kMaxCaches];
  uint8_t layout_of[kMaxCaches];
};
static_assert(sizeof(CompactParams) <= 4096);

// Both ends count bytes from the start of the cache. A move that is skipped has no source.
struct Move {
  int64_t source;
  int64_t target;
};

// Returns the move that fills the path's entry number `place`.
__device__ Move move_to(const CompactParams& p, const CacheLayout& layout, int place) {
  const int64_t past = read(p.past_lens, blockIdx.x), node = read(p.nodes, blockIdx.x, place);
  const int64_t capacity = p.table.columns * layout.block_size;
  if (!within(past, capacity) || node <= place || node >= capacity - past) return {kAbsent};
  const auto locate = [&](int64_t entry) -> int64_t {
    const int64_t block = read(p.table, blockIdx.x, entry / layout.block_size);
    if (!within(block, layout.blocks)) return kAbsent;
    return block * layout.block_stride + entry % layout.block_size * layout.entry_stride;
  };
  const int64_t source = locate(past + node), target = locate(past + place);
  return {target == kAbsent ? kAbsent : source, target};
}

// One thread owns a column. Entries only move down, in rising order, so none is lost.
template <typename Unit>
__device__ void compact(const CacheLayout& layout, Address root, const Move* moves, int width) {
  for (int first = 0; first < width; first += kLoadsInFlight) {
    int64_t sources[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      sources[i] = first + i < width ? moves[first + i].source : kAbsent;
    const uint32_t units = layout.units;
    for (uint32_t column = threadIdx.x; column < layout.heads * units; column += kThreads) {
      const Address start =
          root + column / units * layout.head_stride + column % units * layout.unit_stride;
      Unit held[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (sources[i] != kAbsent) held[i] = *pointer<Unit>(start + sources[i]);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (sources[i] != kAbsent) *pointer<Unit>(start + moves[first + i].target) = held[i];
      }
    }
  }
}

// There is a block for each request (x) and cache (y).
__global__ void __launch_bounds__(kThreads)
    cache_compact_kernel(const __grid_constant__ CompactParams p) {
  __shared__ Move moves[kMaxNodes + 1];
  const CacheLayout& layout = p.layouts[p.layout_of[blockIdx.y]];
  wait_for_previous_launch();
  release_next_launch();
  const int width = p.nodes.columns;
  for (int place = threadIdx.x; place < width; place += kThreads)
    moves[place] = move_to(p, layout, place);
  __syncthreads();
  const Address root = p.caches[blockIdx.y];
  switch (layout.unit_bytes) {
    case sizeof(uint4):
      return compact<uint4>(layout, root, moves, width);
    case sizeof(uint64_t):
      return compact<uint64_t>(layout, root, moves, width);
    case sizeof(uint32_t):
      return compact<uint32_t>(layout, root, moves, width);
    case sizeof(uint16_t):
      return compact<uint16_t>(layout, root, moves, width);
    default:
      return compact<uint8_t>(layout, root, moves, width);
  }
}

}  // namespace

void cache_compact(const CudaStream& stream, const std::vector<Address>& caches,
                   const std::vector<CacheLayout>& layouts, const Ids& table, const Ids& past_lens,
                   const Ids& nodes) {
  for (size_t next = 0; next < caches.size();) {
    CompactParams params{table, past_lens, nodes};
    int count = 0, known = 0;
    for (; next < caches.size() && count < kMaxCaches; ++next, ++count) {
      const auto is_same = [&](const CacheLayout& other) {
        return std::memcmp(&other, &layouts[next], sizeof(other)) == 0;
      };
      const int index =
          std::find_if(params.layouts, params.layouts + known, is_same) - params.layouts;
      if (index == kMaxLayouts) break;
      known = std::max(known, index + 1);
      params.layouts[index] = layouts[next];
      params.layout_of[count] = index;
      params.caches[count] = caches[next];
    }
    launch(stream, {dim3(table.rows, count), kThreads}, cache_compact_kernel, params);
  }
}

}  // namespace mtp
