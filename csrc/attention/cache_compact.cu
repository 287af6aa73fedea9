// Moves the accepted nodes' cache entries together, in every layer at once.
#include <algorithm>
#include <cstring>

#include "tree/links.cuh"

namespace mtp {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;
// What fits in a launch's 4 KB of arguments. More caches take more launches.
constexpr int kMaxCaches = 320;
constexpr int kMaxLayouts = 8;

struct CompactParams {
  Ids slots;
  Ids past_lens;
  Ids nodes;
  CacheLayout layouts[kMaxLayouts];
  Address caches[kMaxCaches];
  uint8_t layout_of[kMaxCaches];
};
static_assert(sizeof(CompactParams) <= 4096);

// One thread owns a column. Entries only move down, in rising order, so none is lost.
template <typename Unit>
__device__ void compact(const CompactParams& p, const CacheLayout& layout, Address root,
                        int64_t room) {
  const int width = p.nodes.columns;
  for (int first = 0; first < width; first += kLoadsInFlight) {
    int64_t sources[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t node = read(p.nodes, blockIdx.x, min(first + i, width - 1));
      sources[i] = first + i < width && node > first + i && node < room ? node : kAbsent;
    }
    const uint32_t units = layout.units;
    for (uint32_t column = threadIdx.x; column < layout.heads * units; column += kThreads) {
      const Address start =
          root + column / units * layout.head_stride + column % units * layout.unit_stride;
      Unit held[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (sources[i] != kAbsent)
          held[i] = *pointer<Unit>(start + sources[i] * layout.entry_stride);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (sources[i] != kAbsent)
          *pointer<Unit>(start + (first + i) * layout.entry_stride) = held[i];
      }
    }
  }
}

// A block for each request (x) and cache (y).
__global__ void __launch_bounds__(kThreads)
    cache_compact_kernel(const __grid_constant__ CompactParams p) {
  const CacheLayout& layout = p.layouts[p.layout_of[blockIdx.y]];
  wait_for_previous_launch();
  release_next_launch();
  const int64_t slot = read(p.slots, blockIdx.x), past = read(p.past_lens, blockIdx.x);
  if (!within(slot, layout.slots) || !within(past, layout.capacity)) return;
  const Address root =
      p.caches[blockIdx.y] + slot * layout.slot_stride + past * layout.entry_stride;
  const int64_t room = layout.capacity - past;
  switch (layout.unit_bytes) {
    case sizeof(uint4):
      return compact<uint4>(p, layout, root, room);
    case sizeof(uint64_t):
      return compact<uint64_t>(p, layout, root, room);
    case sizeof(uint32_t):
      return compact<uint32_t>(p, layout, root, room);
    case sizeof(uint16_t):
      return compact<uint16_t>(p, layout, root, room);
    default:
      return compact<uint8_t>(p, layout, root, room);
  }
}

}  // namespace

void cache_compact(const Queue& queue, const std::vector<Address>& caches,
                   const std::vector<CacheLayout>& layouts, const Ids& slots, const Ids& past_lens,
                   const Ids& nodes) {
  for (size_t next = 0; next < caches.size();) {
    CompactParams params{slots, past_lens, nodes};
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
    launch(queue, {dim3(slots.rows, count), kThreads}, cache_compact_kernel, params);
  }
}

}  // namespace mtp
