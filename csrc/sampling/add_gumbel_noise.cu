// Writes each logit plus its noise, in fp32.
#include "sampling/gumbel.cuh"
#include "sampling/spans.cuh"

namespace mtp {
namespace {

// There is a warp for each span of each row.
__global__ void __launch_bounds__(kItemThreads)
    add_noise_kernel(const Values logits, const Noise noise, float* scores) {
  wait_for_previous_launch();
  release_next_launch();
  const SpanIndex index(spans_in(logits));
  if (!index.exists) return;
  const RowNoise row(noise, index.row);
  const int width = logits.matrix.columns, end = min(width, (index.span + 1) * kSpanColumns);
#pragma unroll 8
  for (int column = index.span * kSpanColumns + lane(); column < end; column += kWarpSize) {
    scores[int64_t{index.row} * width + column] =
        row.score(read(logits, index.row, column), token_of(noise, column));
  }
}

}  // namespace

void add_gumbel_noise(const CudaStream& stream, const Values& logits, const Noise& noise,
                      Address scores) {
  launch(stream, SpanIndex::shape(logits.matrix.rows, spans_in(logits)), add_noise_kernel, logits,
         noise, pointer<float>(scores));
}

}  // namespace mtp
