// A decoder layer's 16-bit projections on a GPU without Hopper's instructions.
#include "gemm/register_stream/launch.cuh"
#include "gemm/register_stream/plain_weights.cuh"
#include "gemm/register_stream/portable_loop.cuh"

namespace mtp {

void portable_linear(const CudaStream& stream, const StreamedProducts& products,
                     const RegisterPlan& plan) {
  dispatch_16_bits(products.dtype, [&](auto element) {
    using Weights = registers::PlainWeights<decltype(element)>;
    const int columns = products.activations.columns;
    registers::launch_stream<registers::PortableLoop, Weights, 8, 16>(stream, products, plan,
                                                                      {columns});
  });
}

}  // namespace mtp
