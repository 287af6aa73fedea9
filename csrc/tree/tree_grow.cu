// One level of a dynamic tree: scores the frontier's children, and picks the next frontier.
#include "tree/pool.cuh"

namespace mtp {
namespace {

static_assert(kMaxBranching * kMaxBranching <= kMaxPool);

// Every load is issued before the first store, which the compiler must assume might change it.
struct Entry {
  int64_t token;
  int64_t parent;
  float score;

  __device__ static Entry earlier(const Growth& g, int64_t request, int entry) {
    return {read(g.earlier.tokens, request, entry), read(g.earlier.parents, request, entry),
            read(g.earlier.scores, request, entry)};
  }

  __device__ static Entry child(const Growth& g, int64_t request, int child) {
    const int row = child / static_cast<int>(g.next.ids.columns);
    const float logprob = fminf(usable_score(read(g.logprobs, request, child)), 0.0f);
    return {read(g.tokens, request, child), read(g.frontier.ids, request, row),
            usable_score(read(g.frontier.scores, request, row) + logprob)};
  }

  __device__ void store(const Pool& pool, int64_t request, int entry) const {
    write(pool.tokens, request, entry, token);
    write(pool.parents, request, entry, parent);
    pointer<float>(pool.scores.matrix.data)[request * pool.tokens.columns + entry] = score;
  }
};

// There is a block for each request, and a thread for each entry, the new ones first.
__global__ void __launch_bounds__(kMaxNodes) tree_grow_kernel(const __grid_constant__ Growth g) {
  __shared__ ArgmaxKey keys[kMaxPool];
  __shared__ uint32_t kept[kMaxPool / kWarpSize];
  const int64_t request = blockIdx.x;
  const int k = g.next.ids.columns, children = g.tokens.columns;
  const int earlier = g.earlier.tokens.columns;
  wait_for_previous_launch();
  release_next_launch();

  // Most threads have one child, and most masks one word, so this load overlaps the ranking.
  const auto parent_word = [&](int child, int word) {
    const int64_t row = request * g.frontier.ids.columns + child / k;
    return pointer<uint32_t>(g.frontier.mask)[row * g.mask_words + word];
  };
  const uint32_t early_word =
      threadIdx.x < children && g.mask_words ? parent_word(threadIdx.x, 0) : 0;

  // Fill the pool.
#pragma unroll 1
  for (int i = threadIdx.x; i < children + earlier; i += blockDim.x) {
    const bool is_new = i < children;
    const Entry entry =
        is_new ? Entry::child(g, request, i) : Entry::earlier(g, request, i - children);
    entry.store(g.pool, request, is_new ? earlier + i : i - children);
    if (is_new) keys[i] = make_key(rank_of(entry.score), i);
  }
  __syncthreads();

  // The k best children are the next frontier. Each takes its parent's mask, and adds itself.
  mark_best(keys, children, k, kept);
#pragma unroll 1
  for (int child = threadIdx.x; child < children; child += blockDim.x) {
    if (!is_marked(kept, child)) continue;
    const int place = marked_before(kept, child), row = child / k, node = g.first_node + place;
    const int64_t token = read(g.tokens, request, child);
    const int64_t to = (request * k + place) * g.mask_words;
#pragma unroll 1
    for (int word = 0; word < g.mask_words; ++word) {
      const uint32_t own = word == node / kMaskBits ? 1u << node % kMaskBits : 0;
      const bool is_early = word == 0 && child == threadIdx.x;
      pointer<uint32_t>(g.next.mask)[to + word] =
          own | (is_early ? early_word : parent_word(child, word));
    }
    write(g.next_tokens, request, place, token);
    write(g.next.ids, request, place, g.first_id + child);
    write(g.parent_rows, request, place, row);
    pointer<float>(g.next.scores.matrix.data)[request * k + place] =
        float_of_rank(keys[child] >> 32);
  }
}

}  // namespace

void tree_grow(const CudaStream& stream, const Growth& growth) {
  require(growth.tokens.columns <= kMaxPool, "a level has too many candidates");
  launch(stream, block_for_each(growth.tokens.rows, growth.pool.tokens.columns), tree_grow_kernel,
         growth);
}

}  // namespace mtp
