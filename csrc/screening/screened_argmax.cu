#include "screening/screen.cuh"

namespace mtp {

void screened_argmax(const Queue& queue, const Product& product, const Screen& screen,
                     const StreamPlan& plan, int guesses, const HeadOutputs& outputs) {
  require(screen.bits == 8 || screen.bits == 4, "a screen has 8 or 4 bits");
  screen::split_activations(queue, product, screen);
  screen::estimate(queue, product, screen, plan);
  screen::cut(queue, product, screen, plan.row_blocks, guesses);
  screen::rescore(queue, product, screen, outputs);
}

}  // namespace mtp
