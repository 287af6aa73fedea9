#pragma once

#include <cuda.h>

#include "kernels.h"

namespace mtp {

// Describes a matrix of 8- or 16-bit values to the copy engine, in swizzled boxes of 128 bytes a
// row.
CUtensorMap k_tile_map(const Matrix& matrix, int element_bytes, int box_rows);

// This is the same for 16-bit rows of whole K-tiles, with several K-tiles in a box.
CUtensorMap k_tiles_map(const Matrix& matrix, int box_rows, int box_k_tiles);

}  // namespace mtp
