// The host side of every kernel. Python has checked shapes and dtypes and owns all memory.
#pragma once

#include <cstdint>
#include <vector>

namespace mtp {

// A device pointer. Zero stands for an optional tensor that is absent.
using Address = std::uintptr_t;

enum class DType : int { kFloat32, kFloat16, kBFloat16 };

enum class Activation : int { kSilu, kSigmoid, kGeluTanh };

struct CudaStream {
  int device;
  Address handle;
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

struct Values {
  DType dtype;
  Matrix matrix;
};

// Token ids or lengths. A vector has one column.
struct Ids : Matrix {
  bool is_int64;
};

// One block of columns in the output of rms_norm.
struct NormPart {
  Matrix input;
  Address ids;  // if present, token t reads row ids[t], which is asserted to be in the input
  bool ids_are_int64;
  Address weight;  // if absent, the rows are copied as they are
  bool weight_is_fp32;
  float eps;
  bool cast_first;
  bool unit_offset;
  Address gate;  // if present, laid out as the input, which is multiplied by its activation
  Activation activation;
  int head_size;  // With a gate, the norm is of each run of so many columns.
  // If present, this is laid out as the output and added to a norm that has no gate. The sum is
  // then multiplied by any `factor`, which is one value.
  Address residual;
  Address factor;
};

// rms_norm prefetches the start of the next kernel's weights into L2 (sm_90 and later). Memory
// would otherwise idle while one kernel drains and the next starts. Both sizes are multiples of 16.
struct Prefetch {
  Address data;
  int rows;
  int64_t pitch_bytes;
  int row_bytes;
};

// mtp_ops/ops/gemm/planning.py chooses how the weight stream covers a [rows, K] weight.
struct StreamPlan {
  int token_tile;         // tokens, padded to a size that is compiled
  int tile_rows;          // weight rows that a block multiplies at a time
  int row_blocks;         // blocks along the rows; each takes every row_blocks-th tile
  int splits;             // blocks along K, which form a cluster
  int stages;             // shared-memory stages in flight
  int k_tiles_per_stage;  // a K-tile is 128 bytes of K
  int early_stages;       // stages whose weights are asked for before the norm has ended
  bool paired;            // two row blocks share their loads of 16-bit activations
};

// A product is activations [tokens, K] times weight [rows, K] transposed, plus bias [rows]. Both
// matrices have contiguous rows that start on 16-byte boundaries.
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

// A logit's Gumbel noise follows from its row's counter plus its token's id.
struct Noise {
  Address counters;      // int64 [rows]; if absent, there is no noise
  Address temperatures;  // fp32 [rows], which scale it
  Address d2t;           // optional, int64 [columns]: column c stands for token c + d2t[c]
};

// Writes one or two normalised parts side by side into `output`, and clears `scratch_words`
// uint64s. With `releases_early` the next kernel starts sooner, even before the last launch has
// ended.
void rms_norm(const CudaStream& stream, DType dtype, const std::vector<NormPart>& parts,
              const Matrix& output, Address scratch, int scratch_words,
              const std::vector<Prefetch>& prefetches, bool releases_early);

// These three must directly follow the rms_norm that wrote their activations: they read the weight
// before that launch has ended, which is safe only because it has waited for all earlier work.
// Any other launch that is known to have done so, and does not write the weight, serves as well.
// linear takes up to four products of the same activations, and adds `residual` to the first.
// With `raw_sums`, the outputs are the fp32 sums, with no bias or residual.
void linear(const CudaStream& stream, const std::vector<Product>& products, const StreamPlan& plan,
            const std::vector<Address>& outputs, Address residual, bool raw_sums);
void lm_head_argmax(const CudaStream& stream, const Product& product, const StreamPlan& plan,
                    const HeadOutputs& outputs);
void noisy_head_argmax(const CudaStream& stream, const Product& product, const StreamPlan& plan,
                       const Noise& noise, const HeadOutputs& outputs);

// A head's low-bit copy, and the scratch of one call. docs/screening.md defines the terms.
struct Screen {
  int bits;
  int tokens;
  Matrix codes;           // int8 [rows, bytes]; with 4 bits, byte j has columns j and bytes + j
  Address row_terms;      // fp32 [rows, 4] with 8 bits, [rows, 1] with 4
  Address mean;           // bf16 [K]
  Address column_scales;  // bf16 [K]
  Address row_hashes;     // uint32 [rows], of the weight that the copy was made from
  Address stale;          // int32, 0 or 1. Set when a row has changed; all rows are then rescored
  Address stale_on_host;  // int32 in pinned memory, set with it
  Matrix planes;          // int8 [tokens * 2, bytes]; with 4 bits, token_tile / 2 more rows
  Address token_terms;    // fp32 [tokens, 4]
  Address ceilings;       // ranks, uint16 [runs of 16 rows, tokens, 16]
  Address block_leaders;  // uint64 [tokens, row_blocks]
  Address cuts;           // uint64 [tokens]
  Address survivors;      // optional, int64 [tokens + 1]: for each token, then their union
};

// Runs lm_head_argmax through a screen, with the same rule about rms_norm. `plan` is for the codes,
// and with 4 bits at least `guesses` rows are rescored. There are no logits. Only the rescored
// rows get the noise, so it needs 4 bits.
void screened_argmax(const CudaStream& stream, const Product& product, const Screen& screen,
                     const StreamPlan& plan, int guesses, const Noise& noise,
                     const HeadOutputs& outputs);

// Fills uint32 [rows]. The weight's rows are contiguous, aligned multiples of 16 bytes.
void row_hashes(const CudaStream& stream, const Matrix& weight, int element_bytes, Address hashes);

// Returns how many clusters of `splits` blocks, one block to a multiprocessor, the device runs at
// once.
int resident_clusters(int device, int splits);

// Each row is cut into `chunks`; with more than one, `scratch` is uint64 [rows, chunks].
void argmax(const CudaStream& stream, DType dtype, const Matrix& logits, int chunks,
            Address scratch, Address tokens, Address values);

// The drafts of a packed batch, whose first requests are contexts, and what is accepted of them.
struct DraftBatch {
  int64_t contexts;
  Ids drafts;      // [requests - contexts, K]
  Ids accepted;    // [requests, K + 1]
  Address counts;  // int32 [requests]
};

struct Relaxation {
  Values deltas;
  Ids slots;
  int top_k;
  float relaxed_delta;
  int64_t begin_think;
  int64_t end_think;
  Ids input_ids;          // optional, with offsets
  Address offsets;        // from row_offsets
  Ids next_chunk_tokens;  // optional
};

// Each setting is an optional array with a value for each request, and a value for when it is
// absent.
struct Sampling {
  Values uniforms;     // [requests, K + 1]
  Values draft_probs;  // optional, fp32 [generation requests * K, vocabulary]
  Address temperatures;
  float temperature;
  Ids top_ks;
  int top_k;
  Address top_ps;
  float top_p;
};

void accept_tokens(const CudaStream& stream, const Ids& targets, const DraftBatch& batch);
void accept_drafts_relaxed(const CudaStream& stream, const Values& logits, const DraftBatch& batch,
                           const Relaxation& relaxation, Address scratch);
void accept_drafts_sampled(const CudaStream& stream, const Values& logits, const DraftBatch& batch,
                           const Sampling& sampling, Address scratch);

// As in Sampling, each setting is an optional array or else a value.
struct Typical {
  Address alphas;
  float alpha;
  Address thresholds;
  float threshold;
};

// The uniforms are a column. Each `request_rows` rows share their settings.
void sample_targets(const CudaStream& stream, const Values& logits, const Sampling& sampling,
                    const Typical& typical, int request_rows, Address tokens, Address scratch);

// Each of those that has `scratch` takes this much.
int64_t accept_scratch_bytes(int64_t rows, int64_t columns);

// Fills fp32 [rows, columns].
void add_gumbel_noise(const CudaStream& stream, const Values& logits, const Noise& noise,
                      Address scores);

// These follow the filters in Sampling.
struct GumbelFilters {
  Address min_ps;  // fp32 [requests]
  float alpha;     // of typical sampling, as is the threshold
  float threshold;
};

// Each `request_rows` rows share their settings, which must be arrays. No uniforms are read.
void gumbel_sample(const CudaStream& stream, const Values& logits, const Sampling& sampling,
                   const GumbelFilters& filters, Address counters, int request_rows,
                   Address tokens);

// Fills int64 [requests + 1] with the sums of the earlier lengths. A negative length counts as
// zero.
void row_offsets(const CudaStream& stream, const Ids& lengths, Address offsets);

// A step's packed inputs and the pools of windows.
struct PackedStep {
  Ids past_tokens;      // [slots, W]
  Matrix past_hidden;   // slot 0's [W, H]
  int64_t slot_stride;  // of past_hidden
  Ids slots;
  Ids input_ids;
  Matrix hidden;
  int element_bytes;
  Address offsets;  // from row_offsets
  Ids counts;
  int64_t contexts;
};

struct DrafterInputs {
  Ids accepted;
  Ids past_lens;
  Ids next_chunk_tokens;  // optional
  // The rest are results.
  Ids ids;
  Address hidden;
  Ids positions;
  Ids last_rows;
};

void update_history(const CudaStream& stream, const PackedStep& step);
void prepare_drafter_inputs(const CudaStream& stream, const PackedStep& step,
                            const DrafterInputs& drafter);

// What is accepted of each request's tree.
struct Paths {
  Ids tokens;  // [requests, depth + 1]
  Ids nodes;
  Ids counts;
};

struct DraftInputs {
  Ids input_ids;
  Ids seq_lens;
  Ids past_lens;
  Paths accepted;
  Ids next_chunk_tokens;  // optional
  int64_t contexts;
  // The rest are results.
  Ids ids;
  Ids hidden_rows;
  Ids positions;
  Ids last_rows;
};

void draft_inputs(const CudaStream& stream, const DraftInputs& inputs);

// A cache is [blocks, block size, heads, units], with strides in bytes. A slot is a request's only
// block.
struct CacheLayout {
  int64_t blocks;
  int64_t block_size;
  int64_t heads;
  int64_t units;
  int64_t block_stride;
  int64_t entry_stride;
  int64_t head_stride;
  int64_t unit_stride;
  int64_t unit_bytes;  // 1, 2, 4, 8 or 16
};

void cache_compact(const CudaStream& stream, const std::vector<Address>& caches,
                   const std::vector<CacheLayout>& layouts, const Ids& table, const Ids& past_lens,
                   const Ids& nodes);

// The shape is [tokens, heads, dim], where each head's values are contiguous and start on a 16-byte
// boundary.
struct Heads {
  Address data;
  int64_t token_stride;
  int64_t head_stride;
};

struct Attention {
  Heads query;             // of request 0
  int64_t request_stride;  // of the query
  Heads keys;
  Heads values;
  int entries;  // in the cache, from 1 to 2^30
  int query_heads;
  int kv_heads;
  int dim;
  Ids places;      // a block table [requests, W], or each request's first entry
  int block_size;  // 0 without a block table
  Ids positions;   // [requests, tokens]
  int max_length;  // at most W * block_size with a block table
  float scale;
  Address output;  // [requests, tokens, query heads, dim]
};

// Hides entry first + j of a request from each token whose bit j is clear or missing.
struct TreeMask {
  Address bits;  // optional, int32 [requests, tokens, words]
  int64_t request_stride;
  int64_t token_stride;
  int words;
  Ids firsts;  // [requests]
};

// With more than one split, `scratch` has dim + 2 floats for each split of each row of the output.
void cached_attention(const CudaStream& stream, DType dtype, const Attention& attention,
                      const TreeMask& tree, int splits, Address scratch);

// Queries and keys each have a latent part of 512 values, and a rotated part of 64.
struct LatentParts {
  Heads query;             // of request 0
  int64_t request_stride;  // of the query
  Heads keys;              // has one head
};

struct LatentAttention {
  LatentParts latent;
  LatentParts rotated;
  int entries;  // in the cache, from 1 to 2^30
  int heads;
  Ids table;       // [requests, W]
  int block_size;  // a power of two
  Ids positions;   // [requests, tokens]
  int max_length;  // at most W * block_size
  float scale;
  Address output;  // [requests, tokens, heads, 512]
};

struct LatentPlan {
  int tiles;  // of 16 queries, in a block
  int splits;
  Address scratch;  // as for cached_attention
};

void portable_latent_attention(const CudaStream& stream, DType dtype,
                               const LatentAttention& attention, const TreeMask& tree,
                               const LatentPlan& plan);
void hopper_latent_attention(const CudaStream& stream, DType dtype,
                             const LatentAttention& attention, const TreeMask& tree,
                             const LatentPlan& plan);

// Adds each contiguous tensor's sum to its place in `sums`, which is int64. A size may be zero.
void checksum(const CudaStream& stream, const std::vector<Address>& data,
              const std::vector<int64_t>& bytes, Address sums);

// Returns the name of the error that keeps these kernels from loading on a device, or null.
const char* load_error(int device);
// Returns the architecture, as 10 * major + minor, for which the code that this device runs was
// compiled.
int ptx_version(int device);
// Versions are 1000 * major + 10 * minor. The driver's is the newest CUDA that it supports, or 0
// without one.
int runtime_version();
int driver_version();

}  // namespace mtp
