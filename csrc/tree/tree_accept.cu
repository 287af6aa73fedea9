// The deepest path along which every draft is the target's token.
#include "tree/links.cuh"

namespace mtp {
namespace {

__global__ void __launch_bounds__(kMaxNodes)
    tree_accept_kernel(const Ids targets, const Ids tokens, const Ids parents, const Paths paths) {
  __shared__ int64_t wanted[kMaxNodes];
  __shared__ Link links[kMaxNodes];
  __shared__ int best;  // a depth, and below it the node, counted from the last
  const int64_t request = blockIdx.x;
  const int node = threadIdx.x, nodes = parents.columns, width = paths.nodes.columns;
  if (node == 0) best = 0;
  wait_for_previous_launch();
  release_next_launch();

  // Cut the link of every draft that is wrong.
  const int own = min(node, nodes - 1);
  const int64_t token = read(tokens, request, own);
  const Link parent = link_of(own, read(parents, request, own));
  wanted[node] = read(targets, request, own);
  __syncthreads();
  links[node] = node < nodes && parent != kAbsent && token == wanted[parent] ? parent : kAbsent;
  __syncthreads();

  // Find the deepest node that still reaches the root.
  const int depth = depth_of(node, links);
  const int key = within(depth, width) ? depth * kMaxNodes + kMaxNodes - 1 - node : 0;
  const int warp_best = __reduce_max_sync(kFullWarp, key);
  if (lane() == 0) atomicMax(&best, warp_best);
  __syncthreads();

  // Each thread climbs from there to its own place in the path.
  const int last = best / kMaxNodes;
  for (int place = threadIdx.x; place < width; place += blockDim.x) {
    int found = kMaxNodes - 1 - best % kMaxNodes;
    for (int step = place; step < last; ++step) found = links[found];
    write(paths.nodes, request, place, place <= last ? found : kAbsent);
    write(paths.tokens, request, place, place <= last ? wanted[found] : kAbsent);
  }
  if (node == 0) write(paths.counts, request, 0, last + 1);
}

}  // namespace

void tree_accept(const CudaStream& stream, const Ids& targets, const Ids& tokens,
                 const Ids& parents, const Paths& paths) {
  require(parents.columns <= kMaxNodes, "a tree has too many nodes");
  launch(stream, block_for_each(parents.rows, parents.columns), tree_accept_kernel, targets, tokens,
         parents, paths);
}

}  // namespace mtp
