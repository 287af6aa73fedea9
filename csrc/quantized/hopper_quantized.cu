// Projections of a few tokens through quantised weights, on Hopper.
#include "gemm/register_stream/launch.cuh"
#include "quantized/hopper_loop.cuh"
#include "quantized/packed_weights.cuh"

namespace mtp {

void hopper_quantized_linear(const CudaStream& stream, const StreamedProducts& products,
                             const RegisterPlan& plan, const RecordLayout& layout) {
  using namespace registers;
  dispatch_records<ConvertedE4m3>(products.dtype, layout, [&](auto weights) {
    launch_stream<HopperLoop, decltype(weights), 8, 16, 64, 128>(stream, products, plan, layout);
  });
}

}  // namespace mtp
