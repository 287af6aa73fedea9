#include "screening/screen.cuh"

namespace mtp {

void screened_argmax(const CudaStream& stream, const Product& product, const Screen& screen,
                     const StreamPlan& plan, int guesses, const Noise& noise,
                     const HeadOutputs& outputs) {
  require(screen.bits == 8 || screen.bits == 4, "a screen has 8 or 4 bits");
  require(!noise.counters || (screen.bits == 4 && !outputs.values), "noise gives only a guess");
  screen::split_activations(stream, product, screen);
  screen::estimate(stream, product, screen, plan);
  screen::cut(stream, product, screen, plan.row_blocks, guesses);
  screen::rescore(stream, product, screen, noise, outputs);
}

}  // namespace mtp
