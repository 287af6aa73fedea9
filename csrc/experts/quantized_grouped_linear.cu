// Projections through the chosen experts' quantised weights, on any GPU from sm_80 on.
#include "experts/grouped_stream.cuh"
#include "quantized/packed_weights.cuh"

namespace mtp {

void quantized_grouped_linear(const CudaStream& stream, const GroupedProducts& products,
                              const GroupedPlan& plan, const RecordLayout& layout) {
  using namespace registers;
  dispatch_records<NativeE4m3>(products.dtype, layout, [&](auto weights) {
    launch_grouped<decltype(weights)>(stream, products, plan, layout);
  });
}

}  // namespace mtp
