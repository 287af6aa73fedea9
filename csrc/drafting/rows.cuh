// Hidden states as raw rows, moved in the widest unit that their layout allows.
#pragma once

#include "common/ids.cuh"
#include "common/launch.cuh"

namespace mtp {

template <typename Unit>
struct RawRow {
  Address start;
  int64_t step_bytes;

  __device__ RawRow(Address start, int64_t column_stride)
      : start(start),
        step_bytes(sizeof(Unit) == kVectorBytes ? kVectorBytes : column_stride * sizeof(Unit)) {}

  __device__ static RawRow input(const PackedStep& step, int64_t row) {
    const Matrix& hidden = step.hidden;
    return {hidden.data + row * hidden.row_stride * step.element_bytes, hidden.column_stride};
  }

  __device__ static RawRow window(const PackedStep& step, int64_t slot, int64_t entry) {
    const Matrix& window = step.past_hidden;
    const int64_t first = slot * step.slot_stride + entry * window.row_stride;
    return {window.data + first * step.element_bytes, window.column_stride};
  }

  __device__ Unit& operator[](int64_t unit) const {
    return *pointer<Unit>(start + unit * step_bytes);
  }
};

template <typename Unit>
__host__ __device__ int64_t units_in_row(const PackedStep& step) {
  return step.hidden.columns * step.element_bytes / static_cast<int>(sizeof(Unit));
}

// Calls `body` with a value of the unit.
template <typename Body>
void dispatch_unit(const PackedStep& step, Body&& body) {
  const int vector = kVectorBytes / step.element_bytes;
  bool vectors = step.slot_stride % vector == 0;
  for (const Matrix& matrix : {step.hidden, step.past_hidden}) {
    vectors = vectors && matrix.data % kVectorBytes == 0 && matrix.column_stride == 1 &&
              matrix.columns % vector == 0 && matrix.row_stride % vector == 0;
  }
  if (vectors) return body(uint4{});
  return step.element_bytes == 4 ? body(uint32_t{}) : body(uint16_t{});
}

}  // namespace mtp
