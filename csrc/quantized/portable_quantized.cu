// Projections of a few tokens through quantised weights, on any GPU from sm_80 on.
#include "gemm/register_stream/launch.cuh"
#include "gemm/register_stream/portable_loop.cuh"
#include "quantized/packed_weights.cuh"

namespace mtp {

void portable_quantized_linear(const CudaStream& stream, const StreamedProducts& products,
                               const RegisterPlan& plan, const RecordLayout& layout) {
  using namespace registers;
  dispatch_records<E4m3>(products.dtype, layout, [&](auto weights) {
    launch_stream<PortableLoop, decltype(weights), 8, 16, 32, 64>(stream, products, plan, layout);
  });
}

}  // namespace mtp
