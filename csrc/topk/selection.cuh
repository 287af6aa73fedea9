// The exact selections. Each finds a bin that holds the k-th score and few others, writes the
// columns of all better bins, and ranks that bin's members against each other.
#pragma once

#include "common/argmax_key.cuh"
#include "topk/histogram.cuh"
#include "topk/mailbox.cuh"
#include "topk/sources.cuh"

namespace mtp::topk {

constexpr int kMaxMembers = 512;

// This lies in shared memory.
struct Tally {
  Histogram histogram;
  Mailbox<kMaxMembers> members;
  int member_count, winner_count;
};

// Free shared memory, in which a block's winners wait so as to be stored side by side.
struct Staging {
  void* start;
  int bytes;
};

// The distance rises as the score falls. Adding zero makes -0 into +0, and every NaN the one with
// all bits set but the sign, which comes first.
__device__ inline uint32_t distance_from_best(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (~(bits >> 31) & 0x7fffffff);
}

// Its methods are for the whole cluster, and need a histogram that is clear.
struct Selection {
  Tally& tally;
  Cluster cluster;
  int length;
  int k;
  int* columns;

  // If this fails, it has written nothing.
  template <typename Source>
  __device__ bool by_bins(Source& source, const LinearBins& bins, const Staging& staging) const {
    source.for_each_tile([&](const auto& tile) {
      tile.for_each([&](uint32_t, Item item) { tally.histogram.add(bins(item.score)); });
    });
    const Cut cut = tally.histogram.find(cluster, k);
    if (cut.bin < 0 || cut.members.all > most_members()) return false;
    write(source, cut, staging, [&](Item item, bool& wins, bool& is_kept) {
      const float depth = bins.depth(item.score);
      wins = depth < bins.first_depth(cut.bin), is_kept = depth < bins.first_depth(cut.bin + 1);
    });
    return true;
  }

  // Takes a digit at a time from a key: the score's distance from the best, then the column.
  // No two keys are equal, so this always ends.
  template <typename T>
  __device__ void by_radix(Slice<T>& slice, const Staging& staging) const {
    constexpr int kLowestBit = sizeof(T) == 4 ? 0 : 32 - 2 * kDigitBits;  // 16-bit scores end there
    const auto distance = [](Item item) {
      return distance_from_best(item.score) & ~0u << kLowestBit;
    };
    uint32_t first_distance = 0, first_column = 0;  // of the bin that holds the cut
    bool on_columns = false;
    int shift = 32 - kDigitBits;
    Cut cut{};
    while (true) {
      const auto count = [&](uint32_t offset) {
        tally.histogram.add(min(offset >> shift, uint32_t{kBins}));
      };
      slice.for_each_tile([&](const auto& tile) {
        if (on_columns) {
          tile.for_each([&](uint32_t, Item item) {
            count(distance(item) == first_distance ? item.column - first_column : ~0u);
          });
        } else {
          tile.for_each(
              [&](uint32_t, Item item) { count(distance_from_best(item.score) - first_distance); });
        }
      });
      const Cut digit = tally.histogram.find(cluster, k - cut.above.all);
      (on_columns ? first_column : first_distance) += uint32_t(digit.bin) << shift;
      cut.above = {cut.above.all + digit.above.all, cut.above.earlier + digit.above.earlier};
      cut.members = digit.members;
      if (cut.members.all <= most_members()) break;
      if (!on_columns && shift == kLowestBit) on_columns = true, shift = 32 - __clz(length - 1);
      shift = max(shift - kDigitBits, 0);
      start_over();
    }

    const uint64_t first = uint64_t{first_distance} << 32 | first_column;
    const uint64_t last = first + ((uint64_t{1} << (on_columns ? shift : shift + 32)) - 1);
    write(slice, cut, staging, [&](Item item, bool& wins, bool& is_kept) {
      const uint64_t key = uint64_t{distance(item)} << 32 | item.column;
      wins = key < first, is_kept = key <= last;
    });
  }

  __device__ void start_over() const {
    cluster.sync();
    tally.histogram.clear();
    __syncthreads();
  }

 private:
  // Ranking takes the square of their number, and must stay cheaper than more passes.
  __device__ int most_members() const {
    constexpr int kFewest = 128, kColumnsForEach = 32;
    return min(max(length / kColumnsForEach, kFewest), kMaxMembers);
  }

  template <typename Source, typename Classify>
  __device__ void write(Source& source, const Cut& cut, const Staging& staging,
                        Classify classify) const {
    const bool is_staged = k <= staging.bytes / static_cast<int>(sizeof(int));
    int* const destination = columns + cut.above.earlier;
    int* const staged = static_cast<int*>(staging.start);
    cluster.stop_reading();
    source.for_each_tile([&](const auto& tile) {
      uint32_t winning = 0, kept = 0;
      tile.for_each([&](uint32_t bit, Item item) {
        bool wins, is_kept;
        classify(item, wins, is_kept);
        if (wins) winning |= bit;
        if (is_kept) kept |= bit;
      });
      for (uint32_t undecided = kept ^ winning; undecided;) {
        const Item item = tile.item(take_from(undecided));
        const int place = cut.members.earlier + atomicAdd(&tally.member_count, 1);
        tally.members.send(cluster, place, make_key(rank_of(item.score), item.column));
      }
      const auto store = [&](int* next) {
        while (winning) *next++ = tile.item(take_from(winning)).column;
      };
      const int first = atomicAdd(&tally.winner_count, __popc(winning));
      is_staged ? store(staged + first) : store(destination + first);
    });
    __syncthreads();

    // The first quarter of the block goes straight on to the ranking.
    const int ranking = blockDim.x / 4;
    if (is_staged && threadIdx.x >= ranking) {
      const int count = tally.winner_count;
#pragma unroll 4
      for (int i = threadIdx.x - ranking; i < count; i += blockDim.x - ranking)
        destination[i] = staged[i];
    }
    if (cluster.rank == 0) rank_members(cut);
    cluster.await_readers();
  }

  // A few lanes count, between them, the members that beat one.
  __device__ void rank_members(const Cut& cut) const {
    constexpr int kLanes = 4;
    const int count = cut.members.all, part = threadIdx.x % kLanes;
    const ArgmaxKey* const keys = tally.members.keys;
    tally.members.await(cluster, count);
#pragma unroll 1
    for (int member = threadIdx.x / kLanes; member - lane() / kLanes < count;
         member += blockDim.x / kLanes) {
      const ArgmaxKey key = keys[min(member, count - 1)];
      int ahead = 0;
#pragma unroll 4
      for (int other = part; other < count; other += kLanes) ahead += keys[other] > key;
      const int place = cut.above.all + warp_sum<kLanes>(ahead);
      if (part == 0 && member < count && place < k) columns[place] = index_of(key);
    }
  }
};

}  // namespace mtp::topk
