// Looks positions up in a block table, and never leaves the cache.
#pragma once

#include <algorithm>

#include "common/numeric.cuh"

namespace mtp {

// The block table is read as 32-bit words, and the host works out all that it can beforehand.
// Starts are a table of one column, whose cells count entries and whose blocks never end.
struct Table {
  const int32_t* words;
  int64_t row_stride;
  int64_t column_stride;
  int high_word;  // of a cell: 1 in an int64, and 0 in an int32
  int last_column;
  int column_shift;  // from a position to its column
  int cell_shift;    // from a cell to its first entry
  uint32_t beyond;   // a cell that lies past the cache
  int last_entry;
};

inline Table table_of(const Ids& cells, int block_size, int entries, int max_length) {
  constexpr int kEndless = 31;
  const int shift = block_size ? cuda::std::countr_zero<uint32_t>(block_size) : 0;
  return {pointer<int32_t>(cells.data),
          cells.row_stride << cells.is_int64,
          cells.column_stride << cells.is_int64,
          cells.is_int64,
          static_cast<int>(std::min<int64_t>(cells.columns - 1, max_length)),
          block_size ? shift : kEndless,
          shift,
          static_cast<uint32_t>(entries >> shift) + 1,
          entries - 1};
}

// The table's cell for a position is held as the words that were loaded, since widening an int32
// would wait for the load.
struct Cell {
  int32_t low;
  int32_t high;

  Cell() = default;
  __device__ Cell(const Table& table, int64_t request, int position) {
    const int column = min(position >> table.column_shift, table.last_column);
    const int32_t* words = table.words + request * table.row_stride + column * table.column_stride;
    low = words[0];
    high = words[table.high_word];
  }

  // Returns the block's first entry, clamped between 0 and a little past the cache.
  __device__ uint32_t start(const Table& table) const {
    const uint32_t value = table.high_word * high ? ~0u : low;
    return high < 0 ? 0 : min(value, table.beyond) << table.cell_shift;
  }

  __device__ int entry(const Table& table, int position) const {
    const uint32_t offset = position & ((1u << table.column_shift) - 1);
    return min(start(table) + offset, static_cast<uint32_t>(table.last_entry));
  }
};

}  // namespace mtp
