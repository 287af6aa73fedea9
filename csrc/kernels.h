// The host side of every kernel. Python has checked shapes and dtypes and owns all memory.
#pragma once

#include <cstdint>
#include <vector>

namespace mtp {

// A device pointer. Zero stands for an optional tensor that is absent.
using Address = std::uintptr_t;

enum class DType : int { kFloat32, kFloat16, kBFloat16 };

struct Queue {
  int device;
  Address stream;
  // Programmatic dependent launch (sm_90 and later): a kernel starts while the one before it ends.
  bool overlap_launches;
};

// Strides count elements.
struct Matrix {
  Address data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

// One block of columns in the output of rms_norm.
struct NormPart {
  Matrix input;
  Address ids;  // if present, token t reads row ids[t] of the input
  bool ids_are_int64;
  Address weight;  // if absent, the rows are copied as they are
  bool weight_is_fp32;
  float eps;
  bool cast_first;
  bool unit_offset;
};

// The start of the next kernel's weight, for rms_norm to ask into L2 (sm_90 and later). Memory
// would otherwise idle while one kernel drains and the next starts. Both sizes are multiples of 16.
struct Prefetch {
  Address data;
  int rows;
  int64_t pitch_bytes;
  int row_bytes;
};

// How the weight stream covers a [rows, depth] weight; chosen by mtp_ops/ops/_plan.py.
struct StreamPlan {
  bool hopper;
  int token_tile;       // tokens, padded to a size that is compiled
  int tile_rows;        // weight rows that a block multiplies at a time
  int row_blocks;       // blocks along the rows; each takes every row_blocks-th tile
  int splits;           // blocks along the depth, which form a cluster
  int stages;           // shared-memory stages in flight
  int slabs_per_stage;  // a slab is 128 bytes of depth
  int early_stages;     // stages whose weights are asked for before the norm has ended
};

// activations [tokens, depth] times weight [rows, depth] transposed, plus bias [rows].
// Both matrices have contiguous rows that start on 16-byte boundaries.
struct Product {
  DType dtype;
  Matrix activations;
  Matrix weight;
  Address bias;
  bool round_before_bias;
};

struct HeadOutputs {
  Address tokens;   // int64 [tokens]
  Address values;   // optional, [tokens]
  Address logits;   // optional, [tokens, rows]
  Address scratch;  // uint64 [tokens + 1], cleared by rms_norm
};

// Writes one or two normalised parts side by side into `output`, and clears `scratch_words`
// uint64s.
void rms_norm(const Queue& queue, DType dtype, const std::vector<NormPart>& parts,
              const Matrix& output, Address scratch, int scratch_words, const Prefetch& prefetch);

// These two must directly follow the rms_norm that wrote their activations: they read the weight
// before that launch has ended, which is safe only because it has waited for all earlier work.
void eh_proj(const Queue& queue, const Product& product, const StreamPlan& plan, Address output);
void lm_head_argmax(const Queue& queue, const Product& product, const StreamPlan& plan,
                    const HeadOutputs& outputs);

// How many clusters of `splits` blocks, one block to a multiprocessor, the device runs at once.
int resident_clusters(int device, int splits);

// Each row is cut into `chunks`; with more than one, `scratch` is uint64 [rows, chunks].
void argmax(const Queue& queue, DType dtype, const Matrix& logits, int chunks, Address scratch,
            Address tokens, Address values);

// Reads `bytes` (a multiple of 16) and does nothing else: the floor in the benchmarks.
void read_floor(const Queue& queue, Address data, int64_t bytes, int blocks, bool evict_first,
                Address sink);

}  // namespace mtp
