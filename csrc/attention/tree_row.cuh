// Reads a tree mask for attention, 32 entries at a time.
#pragma once

#include "common/ids.cuh"

namespace mtp {

// One token's row of a tree mask.
struct TreeRow {
  static constexpr int kWordBits = 32;
  const uint32_t* bits;
  int first;
  uint32_t held[2];

  TreeRow() = default;
  __device__ TreeRow(const TreeMask& tree, int64_t request, int token) {
    constexpr int64_t kFar = 1 << 30;  // past every key, and no difference overflows
    bits = pointer<uint32_t>(tree.bits) + request * tree.request_stride + token * tree.token_stride;
    first = min(max(read(tree.firsts, request), -kFar), kFar);
  }

  // The shift rounds down, also below zero.
  __device__ int word_of(int key) const { return (key - first) >> 5; }

  // Loads the words that cover a chunk. Outside the mask, any word will do.
  __device__ void load(int key, int words) {
#pragma unroll
    for (int i = 0; i < 2; ++i) held[i] = bits[min(max(word_of(key) + i, 0), words - 1)];
  }

  // Bit i is set if the mask shows entry `key` + i. That chunk's words must have been loaded.
  __device__ uint32_t shown_from(int key, int words) const {
    const auto word = [&](int i) {
      const int index = word_of(key) + i;
      return index < 0 ? ~0u : (index < words ? held[i] : 0);
    };
    return __funnelshift_r(word(0), word(1), (key - first) & (kWordBits - 1));
  }
};

}  // namespace mtp
