// A decoder layer's 16-bit projections on a GPU without Hopper's instructions.
#include "gemm/portable/launch.cuh"
#include "gemm/portable/plain_weights.cuh"

namespace mtp {

void portable_linear(const CudaStream& stream, const PortableProducts& products,
                     const PortablePlan& plan) {
  dispatch_16_bits(products.dtype, [&](auto element) {
    using Weights = portable::PlainWeights<decltype(element)>;
    const int columns = products.activations.columns;
    portable::launch_stream<Weights>(stream, products, plan, {columns});
  });
}

}  // namespace mtp
