// Convolves and normalises packed prompts for the chunked delta rule, and makes their gates.
#include "recurrent/mixing.cuh"

namespace mtp {
namespace {

constexpr int kRun = kWarpSize;  // A warp walks so many tokens, and a lane makes the gates of one.
constexpr int kBatch = 4;        // tokens whose loads are in flight together
static_assert(kRun >= kHistory, "only a prompt's first run may need the convolution's state");

struct PrefillParams {
  DeltaPrompts prompts;
  DeltaWeights weights;
  DeltaMixed mixed;
  int key_heads;
  int value_heads;
};

// Each prompt may waste one number, so that the count of runs does not depend on the bounds.
__host__ __device__ int64_t first_run(int64_t prompt, int64_t begin) {
  return begin / kRun + prompt;
}

__device__ int64_t prompt_of_run(const DeltaPrompts& prompts, int64_t run) {
  int64_t low = 0, high = prompts.slots.rows;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (first_run(middle, read(prompts.bounds, middle)) <= run ? low : high) = middle;
  }
  return low;
}

// A lane's channels of one head, over the tokens of one prompt.
template <typename T>
struct PromptChannels {
  const DeltaPrompts& prompts;
  int64_t slot;
  int64_t begin;
  int head;

  __device__ Channels<T>& history(int index) const {
    return lane_channels(row_of<T>(prompts.conv_state, slot, index), head);
  }
  __device__ Channels<T> own(int64_t token) const {
    return lane_channels(row_of<T>(prompts.qkv, 0, token), head);
  }
  // The tokens before the prompt's first count back from the end of the convolution's state.
  __device__ void load_before(int64_t token, Channels<T>* inputs) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int64_t source = token - kHistory + i;
      inputs[i] = source >= begin ? own(source) : Channels<T>(history(kHistory + source - begin));
    }
  }
};

template <typename T>
__device__ void write_gates(const PrefillParams& p, int64_t token, int head) {
  const Gates gates =
      gates_of(p.weights, row_of<T>(p.prompts.a, 0, token), row_of<T>(p.prompts.b, 0, token), head);
  pointer<float>(p.mixed.g)[token * p.value_heads + head] = gates.g;
  pointer<float>(p.mixed.beta)[token * p.value_heads + head] = gates.beta;
}

// There is a warp for each head of each run. The heads are the queries, keys and values in turn.
template <typename T, typename Weight>
__global__ void __launch_bounds__(kItemThreads)
    gated_delta_prefill_kernel(const __grid_constant__ PrefillParams p) {
  const DeltaPrompts& prompts = p.prompts;
  const int heads = 2 * p.key_heads + p.value_heads;
  const int head = warp_item() % heads;
  const int64_t run = warp_item() / heads;
  wait_for_previous_launch();
  release_next_launch();
  const int64_t prompt = prompt_of_run(prompts, run);
  const int64_t begin = read(prompts.bounds, prompt), end = read(prompts.bounds, prompt + 1);
  const int64_t first = begin + (run - first_run(prompt, begin)) * kRun;
  if (first >= end) return;
  const int count = min(end - first, int64_t{kRun});
  const PromptChannels<T> channels{prompts, read(prompts.slots, prompt), begin, head};

  Channels<T> inputs[kHistory + kBatch];
  channels.load_before(first, inputs);
  if (first == begin) {
    // No other lane reads this part of the state, so the lane that has read it can move it on.
    Channels<T> kept[kHistory];
    channels.load_before(end, kept);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) channels.history(i) = kept[i];
  }

  const int value_head = head - 2 * p.key_heads;
  const bool is_value = value_head >= 0;
  const Address output = is_value ? p.mixed.v : head < p.key_heads ? p.mixed.q : p.mixed.k;
  const int output_head = is_value ? value_head : head % p.key_heads;
  const int output_stride = (is_value ? p.value_heads : p.key_heads) * kDeltaHead;
  T* row = pointer<T>(output) + first * output_stride;
  const Filter<Weight> filter(p.weights, head);

  // The loads run a batch ahead. Those past the run's end repeat its last token.
  Channels<T> ahead[kBatch];
  const auto load_ahead = [&](int done) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ahead[i] = channels.own(first + min(done + i, count - 1));
  };
  load_ahead(0);
  for (int done = 0; done < count; done += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) inputs[kHistory + i] = ahead[i];
    load_ahead(done + kBatch);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, row += output_stride) {
      Quad mixed = filter.activate(inputs + i);
      if (!is_value) normalize(mixed, 1.0f);
      Channels<T> rounded;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) rounded.set(j, static_cast<T>(mixed.get(j)));
      if (done + i < count) lane_channels(row, output_head) = rounded;
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) inputs[i] = inputs[kBatch + i];
  }
  if (is_value && lane() < count) write_gates<T>(p, first + lane(), value_head);
}

}  // namespace

void gated_delta_prefill(const CudaStream& stream, DType dtype, const DeltaPrompts& prompts,
                         const DeltaWeights& weights, const DeltaMixed& mixed, int key_heads,
                         int value_heads) {
  const PrefillParams params{prompts, weights, mixed, key_heads, value_heads};
  const int64_t runs = first_run(prompts.slots.rows, prompts.tokens);
  dispatch_16_bits(dtype, [&](auto element) {
    using T = decltype(element);
    launch(stream, warp_for_each(runs * (2 * key_heads + value_heads)),
           weights.conv.dtype == DType::kFloat32 ? gated_delta_prefill_kernel<T, float>
                                                 : gated_delta_prefill_kernel<T, T>,
           params);
  });
}

}  // namespace mtp
