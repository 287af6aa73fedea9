// What a selection reads: a block's slice of the row, or its candidates. Both come in tiles, of
// which a thread holds up to 32 items. Each has a bit, so a set of them is one word.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "topk/row_cluster.cuh"

namespace mtp::topk {

constexpr int kTileVectors = 4;  // for one thread
constexpr int kStages = 2;

struct alignas(8) Item {
  float score;
  uint32_t column;
};

// A row as aligned vectors. The first and the last may stick out of it.
template <typename T>
struct Row {
  static constexpr int kSize = kVectorSize<T>;
  using Vector = Pack<T, kSize>;

  const T* scores;
  int length;
  int width;  // columns that may be read

  __device__ int skew() const {
    return reinterpret_cast<Address>(scores) % kVectorBytes / sizeof(T);
  }
  __device__ int vectors() const { return (skew() + length + kSize - 1) / unsigned{kSize}; }
  __device__ int first_column(int vector) const { return vector * kSize - skew(); }
  __device__ const Vector* vector(int index) const {
    return reinterpret_cast<const Vector*>(scores + first_column(index));
  }
};

// Each thread copies its own vectors into a pipeline in shared memory, so no barrier is needed. A
// slice that fits in the pipeline is read from memory only once.
template <typename T>
class Slice {
  static constexpr int kSize = Row<T>::kSize;
  static constexpr int kWords = kVectorBytes / sizeof(uint32_t);
  static constexpr int kInWord = kSize / kWords;
  // A word's second value has its bit in the upper half, where a packed comparison leaves it.
  static constexpr int kHalfBits = 16;
  using Vector = typename Row<T>::Vector;

 public:
  struct Tile {
    Vector* held;  // a warp's width apart
    int vectors;
    int first_column;

    template <typename Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll
      for (int v = 0; v < kTileVectors; ++v) {
        if (v >= vectors) break;
        const Vector vector = held[v * kWarpSize];
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          visit(1u << (v * kWords + i / kInWord + i % kInWord * kHalfBits),
                Item{static_cast<float>(vector.get(i)),
                     uint32_t(first_column + v * kWarpSize * kSize + i)});
        }
      }
    }

    // NaN counts too.
    __device__ uint32_t reaching(T threshold) const {
      uint32_t set = 0;
      if constexpr (kInWord == 1) {
        for_each([&](uint32_t bit, Item item) { set |= item.score < threshold ? 0 : bit; });
      } else {
        using Pair = PairOf<T>;
#pragma unroll
        for (int v = 0; v < kTileVectors; ++v) {
          if (v >= vectors) break;
          const Vector vector = held[v * kWarpSize];
#pragma unroll
          for (int word = 0; word < kWords; ++word) {
            const Pair pair{vector.get(2 * word), vector.get(2 * word + 1)};
            set |= __hgeu2_mask(pair, Pair{threshold, threshold}) & 0x10001u << (v * kWords + word);
          }
        }
      }
      return set;
    }

    __device__ Item item(uint32_t place) const {
      const uint32_t word = kInWord == 1 ? place : place % kHalfBits;
      const uint32_t words = word + (word & ~(kWords - 1)) * (kWarpSize - 1);
      const uint32_t offset = words * kInWord + (kInWord == 1 ? 0 : place / kHalfBits);
      return {static_cast<float>(reinterpret_cast<const T*>(held)[offset]), first_column + offset};
    }
  };

  // `tile_vectors` is less than kTileVectors only if a single tile then holds the slice.
  __device__ Slice(const Row<T>& row, const Cluster& cluster, void* pipeline, int tile_vectors)
      : row_(row), tile_vectors_(tile_vectors) {
    const int share = over_power_of_two(row.vectors() + cluster.size - 1, cluster.size);
    const int in_tile = (threadIdx.x - lane()) * tile_vectors + lane();
    pipeline_ = static_cast<Vector*>(pipeline) + in_tile;
    first_ = share * cluster.rank + in_tile;
    end_ = min(share * (cluster.rank + 1), row.vectors());
  }

  __device__ void start_loading() {
    if (!started_) {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) load(first_ + stage * step(), stage);
    }
    started_ = true;
  }

  // A warp's lanes visit the same number of tiles.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) {
    const bool fits = end_ - (first_ - lane()) <= kStages * step();
    start_loading();
#pragma unroll 1
    for (int first = first_, stage = 0; first - lane() < end_; first += step(), stage ^= 1) {
      __pipeline_wait_prior(kStages - 1);
      const Tile tile{slot(stage), vectors_from(first), row_.first_column(first)};
      if (!is_inside(tile.first_column, tile.vectors, row_.length)) mend_edges(tile);
      visit(tile);
      load(first + kStages * step(), stage);
    }
    started_ = fits;
  }

 private:
  static_assert(kStages == 2);

  __device__ static int step() { return kTileVectors * blockDim.x; }
  __device__ Vector* slot(int stage) const { return pipeline_ + stage * step(); }

  // The result may be negative.
  __device__ int vectors_from(int first) const {
    return min(over_power_of_two(end_ - first + kWarpSize - 1, kWarpSize), tile_vectors_);
  }

  // Tells whether so many of a thread's vectors lie within the first `columns`.
  __device__ static bool is_inside(int first_column, int vectors, int columns) {
    return first_column >= 0 && first_column + ((vectors - 1) * kWarpSize + 1) * kSize <= columns;
  }

  // Always commits a group, so that the tile being awaited is the last but one.
  __device__ void load(int first, int stage) const {
    const int vectors = vectors_from(first), column = row_.first_column(first);
    const auto copy = [&](int v) {
      __pipeline_memcpy_async(slot(stage) + v * kWarpSize, row_.vector(first) + v * kWarpSize,
                              kVectorBytes);
    };
    if (vectors == kTileVectors && is_inside(column, kTileVectors, row_.width)) {
#pragma unroll
      for (int v = 0; v < kTileVectors; ++v) copy(v);
    } else {
#pragma unroll 1
      for (int v = 0; v < vectors; ++v) {
        if (is_inside(column + v * kWarpSize * kSize, 1, row_.width)) copy(v);
      }
    }
    __pipeline_commit();
  }

  // What sticks out of the row becomes -inf. Its columns, unsigned, lose every tie.
  __device__ void mend_edges(const Tile& tile) const {
#pragma unroll 1
    for (int v = 0; v < tile.vectors; ++v) {
      const int first = tile.first_column + v * kWarpSize * kSize;
      if (is_inside(first, 1, row_.length)) continue;
      T* const held = reinterpret_cast<T*>(tile.held + v * kWarpSize);
      const bool was_copied = is_inside(first, 1, row_.width);
#pragma unroll 1
      for (int i = 0; i < kSize; ++i) {
        if (first + i < 0 || first + i >= row_.length) {
          held[i] = static_cast<T>(-INFINITY);
        } else if (!was_copied) {
          held[i] = row_.scores[first + i];
        }
      }
    }
    asm volatile("" ::: "memory");  // the vectors are read as another type
  }

  Row<T> row_;
  Vector* pipeline_;
  int tile_vectors_;
  int first_, end_;  // vectors: this thread's first, and the slice's end
  bool started_ = false;
};

// A list in shared memory that is a single tile.
struct Candidates {
  const Item* items;
  int count;

  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    visit(*this);
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    uint32_t bit = 1;
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += blockDim.x, bit *= 2) visit(bit, items[i]);
  }

  __device__ Item item(uint32_t place) const { return items[place * blockDim.x + threadIdx.x]; }
};

// Removes one item from a set, and returns its place in the tile.
__device__ inline uint32_t take_from(uint32_t& set) {
  const uint32_t place = 31 - __clz(set);
  set ^= 1u << place;
  return place;
}

}  // namespace mtp::topk
