#pragma once

#include <cuda.h>

#include "kernels.h"

namespace mtp {

// Describes a matrix of 8- or 16-bit values to the copy engine, in swizzled boxes of 128 bytes a
// row. With `fetches_ahead`, a miss in L2 also fetches the other half of its 256 bytes.
CUtensorMap k_tile_map(const Matrix& matrix, int element_bytes, int box_rows, bool fetches_ahead);

}  // namespace mtp
