#pragma once

#include <cuda.h>

#include "kernels.h"

namespace mtp {

// Describes a matrix of 8- or 16-bit values to the copy engine, in swizzled boxes of 128 bytes a
// row.
CUtensorMap k_tile_map(const Matrix& matrix, int element_bytes, int box_rows);

}  // namespace mtp
