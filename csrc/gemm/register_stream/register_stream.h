// The host side of the register stream, whose terms fragments.cuh defines.
#pragma once

#include "kernels.h"

namespace mtp {

// mtp_ops/ops/gemm/register_planning.py makes these choices.
struct RegisterPlan {
  int token_tile;    // tokens that a block multiplies, padded to a size that is compiled
  int team_warps;    // warps that share their activations, each with other tiles
  int teams;         // teams in a block, which have the same tiles and share K
  int splits;        // blocks that share K; a second kernel adds their sums
  int team_steps;    // steps that each team has in a stage
  int stages;        // shared-memory stages in flight
  int early_stages;  // stages whose weights are asked for before the last launch has ended
};

struct StreamedWeight {
  Address data;
  int64_t pitch_bytes;  // from row to row, or for records from tile to tile
  int rows;
  Address bias;
  Address output;  // [tokens, rows]
};

// Up to four weights multiply the same activations [tokens, K], whose rows are contiguous and made
// of aligned 16-byte vectors. With early stages, the launch must follow a kernel as `linear` must.
struct StreamedProducts {
  DType dtype;
  Matrix activations;
  std::vector<StreamedWeight> weights;
  Address residual;  // optional, added to the first product
  Address scratch;   // with splits, fp32 [splits, tokens, 16 * tiles]
};

enum class CodeType : int { kE4m3, kUint4, kE2m1 };
enum class ScaleType : int { kFloat32, kFloat16, kBFloat16, kE4m3 };

// This says where things lie in a record of quantised weights. A place of 0 means "absent".
struct RecordLayout {
  CodeType code_type;
  ScaleType scale_type;
  int log2_group_size;
  int group_scale_bytes;
  int row_scale_bytes;  // 0 if a tile's rows share their scale
  int zero_points_at;
  int global_scale_at;
  int step_bytes;
};

void portable_linear(const CudaStream& stream, const StreamedProducts& products,
                     const RegisterPlan& plan);
void portable_quantized_linear(const CudaStream& stream, const StreamedProducts& products,
                               const RegisterPlan& plan, const RecordLayout& layout);
void hopper_quantized_linear(const CudaStream& stream, const StreamedProducts& products,
                             const RegisterPlan& plan, const RecordLayout& layout);
// The weight's output takes its values, as a contiguous [16 * tiles, 128 * steps].
void expand_records(const CudaStream& stream, DType dtype, const StreamedWeight& weight, int steps,
                    const RecordLayout& layout);

}  // namespace mtp
