// The tree of a pool's best entries.
#include "tree/pool.cuh"

namespace mtp {
namespace {

// The block's dynamic shared memory. Ranks and links go by id, and keys by entry.
struct Shared {
  ArgmaxKey* keys;
  uint32_t* kept;
  uint32_t* ranks;
  Link* links;

  static int bytes(int entries) {
    return (entries + 1) * (sizeof(ArgmaxKey) + sizeof(uint32_t) + sizeof(Link)) +
           ceil_div(entries, kWarpSize) * sizeof(uint32_t);
  }

  // There is a spare key, since the compiler reads keys in pairs and may drop the second.
  __device__ Shared(ArgmaxKey* start, int entries)
      : keys(start),
        kept(reinterpret_cast<uint32_t*>(keys + entries + 1)),
        ranks(kept + ceil_div(entries, kWarpSize)),
        links(reinterpret_cast<Link*>(ranks + entries + 1)) {}
};

// There is a block for each request, and a thread for each entry.
__global__ void __launch_bounds__(kMaxNodes)
    tree_prune_kernel(const Ids root_tokens, const Pool pool, const Ids tokens, const Ids parents) {
  extern __shared__ __align__(16) ArgmaxKey memory[];
  const int64_t request = blockIdx.x;
  const int entries = pool.tokens.columns, nodes = tokens.columns;
  const Shared shared(memory, entries);
  wait_for_previous_launch();
  release_next_launch();

  const int64_t root_token = read(root_tokens, request);
  // This is loaded now, so that it has arrived when the ranking ends.
  const int64_t own_token = threadIdx.x < entries ? read(pool.tokens, request, threadIdx.x) : 0;
#pragma unroll 1
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    const int64_t parent = read(pool.parents, request, entry);
    shared.ranks[entry + 1] = rank_of(usable_score(read(pool.scores, request, entry)));
    shared.links[entry + 1] = link_of(entry + 1, parent);
  }
  __syncthreads();

  // An entry is only as good as its worst ancestor, so none is kept without its parent.
#pragma unroll 1
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    uint32_t rank = ~0u;
    int id = entry + 1;
    for (; id > 0; id = shared.links[id]) rank = min(rank, shared.ranks[id]);
    shared.keys[entry] = id == 0 ? make_key(rank, entry) : 0;
  }
  __syncthreads();
  mark_best(shared.keys, entries, nodes - 1, shared.kept);

  // An id's node is the number of kept entries up to it.
#pragma unroll 1
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    if (!is_marked(shared.kept, entry)) continue;
    const int64_t token = entry == threadIdx.x ? own_token : read(pool.tokens, request, entry);
    const int node = marked_before(shared.kept, entry + 1);
    write(parents, request, node, marked_before(shared.kept, shared.links[entry + 1]));
    write(tokens, request, node, token);
  }
  const int last = marked_before(shared.kept, entries);
#pragma unroll 1
  for (int node = threadIdx.x; node < nodes; node += blockDim.x) {
    if (node > 0 && node <= last) continue;
    write(tokens, request, node, node == 0 ? root_token : kAbsent);
    write(parents, request, node, kAbsent);
  }
}

}  // namespace

void tree_prune(const CudaStream& stream, const Ids& root_tokens, const Pool& pool,
                const Ids& tokens, const Ids& parents) {
  const int entries = pool.tokens.columns;
  require(entries <= kMaxPool, "a pool has too many entries");
  LaunchShape shape = block_for_each(tokens.rows, entries);
  shape.shared_bytes = Shared::bytes(entries);
  launch(stream, shape, tree_prune_kernel, root_tokens, pool, tokens, parents);
}

}  // namespace mtp
