// A tree in shared memory, for kernels with a block for each request and a thread for each node.
#pragma once

#include "common/ids.cuh"
#include "common/warp.cuh"
#include "tree/tree.h"

namespace mtp {

constexpr int kAbsent = -1;
constexpr int kMaskBits = 32;

// Returns a node's parent, or kAbsent. A link always points down, so every walk ends.
using Link = int16_t;

__device__ inline Link link_of(int node, int64_t parent) {
  return within(parent, node) ? parent : kAbsent;
}

// The depth is kAbsent unless the links lead to the root.
__device__ inline int depth_of(int node, const Link* links) {
  int depth = 0;
  for (; node > 0; node = links[node]) ++depth;
  return node == 0 ? depth : kAbsent;
}

// A block has whole warps, with a thread for each item if there are few enough.
inline LaunchShape block_for_each(int64_t requests, int items) {
  return {dim3(requests), min(ceil_div(max(items, 1), kWarpSize) * kWarpSize, kMaxNodes)};
}

}  // namespace mtp
