// The host side of the Gated DeltaNet kernels.
#pragma once

#include "kernels.h"

namespace mtp {

// These are mirrored in mtp_ops/ops/recurrent/pools.py.
constexpr int kDeltaHead = 128;  // values in a key head, and in a value head
constexpr int kDeltaTaps = 4;
constexpr int kDeltaMaxTokens = 256;

// A record holds k, then u, then g.
constexpr int kRecordU = kDeltaHead;
constexpr int kRecordG = 2 * kDeltaHead;
constexpr int kRecordSize = kRecordG + 1;

// A tensor that is contiguous after its first two dimensions. Strides count elements. Rows of
// channels start on a multiple of four elements.
struct Stack {
  Address data;
  int64_t stride;
  int64_t row_stride;
};

// One layer's tensors, which have a row for each slot.
struct DeltaPools {
  Stack state;        // fp32 [slots, value heads, kDeltaHead, kDeltaHead]
  Stack conv_state;   // [slots, kDeltaTaps - 1, channels]
  Stack updates;      // fp32 [slots, records, value heads, kRecordSize]
  Stack conv_inputs;  // [slots, records, channels]
};

struct DeltaSizes {
  int64_t slots;
  int64_t records;
  int value_heads;
  int channels;  // a multiple of kDeltaHead
};

// The parameters are contiguous, and are fp32 or have the activations' dtype.
struct DeltaWeights {
  Values conv;     // [channels, kDeltaTaps], aligned to a row
  Values a_log;    // [value heads]
  Values dt_bias;  // [value heads]
};

struct DeltaStep {
  int tokens;
  Stack qkv;       // [requests, tokens, channels]
  Stack a;         // [requests, tokens, value heads]
  Stack b;         // likewise
  Ids slots;       // [requests]
  Ids parents;     // optional, [requests, tokens]
  Address mixed;   // scratch, fp32 [requests, tokens, channels]
  Address gates;   // scratch, fp32 [requests, tokens, value heads, 2]
  Address output;  // [requests, tokens, value heads, kDeltaHead]
};

void gated_delta(const CudaStream& stream, DType dtype, const DeltaStep& step,
                 const DeltaWeights& weights, const DeltaPools& pools, const DeltaSizes& sizes);

// `nodes` is optional.
void gated_delta_commit(const CudaStream& stream, DType dtype,
                        const std::vector<DeltaPools>& layers, const DeltaSizes& sizes,
                        const Ids& slots, const Ids& counts, const Ids& nodes);

// Prompts that lie one after another. The host makes the tables, and has checked them.
struct DeltaPrompts {
  int64_t tokens;    // at least the last bound
  Stack qkv;         // [1, tokens, channels]
  Stack a;           // [1, tokens, value heads]
  Stack b;           // likewise
  Stack conv_state;  // [slots, kDeltaTaps - 1, channels], moved on in place
  Ids bounds;        // [prompts + 1]
  Ids slots;         // [prompts], which differ unless a prompt is empty
};

// These are contiguous.
struct DeltaMixed {
  Address q;     // [tokens, key heads, kDeltaHead], of unit length
  Address k;     // likewise
  Address v;     // [tokens, value heads, kDeltaHead]
  Address g;     // fp32 [tokens, value heads], the logarithm of the decay
  Address beta;  // fp32 [tokens, value heads]
};

// Takes 16-bit values.
void gated_delta_prefill(const CudaStream& stream, DType dtype, const DeltaPrompts& prompts,
                         const DeltaWeights& weights, const DeltaMixed& mixed, int key_heads,
                         int value_heads);

}  // namespace mtp
