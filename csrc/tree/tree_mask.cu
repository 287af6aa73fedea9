// Each node's depth, and a bit for itself and for each of its ancestors.
#include "tree/links.cuh"

namespace mtp {
namespace {

__global__ void __launch_bounds__(kMaxNodes)
    tree_mask_kernel(const Ids parents, const Ids depths, uint32_t* mask) {
  __shared__ Link links[kMaxNodes];
  const int64_t request = blockIdx.x;
  const int node = threadIdx.x, nodes = parents.columns;
  wait_for_previous_launch();
  release_next_launch();
  if (node < nodes) links[node] = link_of(node, read(parents, request, node));
  __syncthreads();
  if (node >= nodes) return;

  const int depth = depth_of(node, links);
  write(depths, request, node, depth);

  // Ancestors come in falling order, so the words are finished from the last to the first.
  const int words = ceil_div(nodes, kMaskBits);
  int ancestor = depth == kAbsent ? kAbsent : node;
  for (int word = words - 1; word >= 0; --word) {
    uint32_t bits = 0;
    for (; ancestor >= word * kMaskBits; ancestor = links[ancestor]) {
      bits |= 1u << ancestor % kMaskBits;
    }
    mask[(request * nodes + node) * words + word] = bits;
  }
}

}  // namespace

void tree_mask(const CudaStream& stream, const Ids& parents, const Ids& depths, Address mask) {
  require(parents.columns <= kMaxNodes, "a tree has too many nodes");
  launch(stream, block_for_each(parents.rows, parents.columns), tree_mask_kernel, parents, depths,
         pointer<uint32_t>(mask));
}

}  // namespace mtp
