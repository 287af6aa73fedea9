// A block's list of the rows whose ceiling reaches some token's cut.
#pragma once

#include "screen/screen.cuh"

namespace mtp::screen {

// Rows are dealt to the blocks in short runs, because likely tokens tend to have neighbouring ids.
constexpr int kRunRows = 16;
// The most rows that a block is dealt. There is room to list them all.
constexpr int kShareRows = 2048;
constexpr int kMaxTokens = 64;

// Lies in shared memory.
class Survivors {
 public:
  __device__ void clear() {
    for (int i = threadIdx.x; i < kShareRows; i += blockDim.x) token_bits_[i] = 0;
    if (threadIdx.x < kMaxTokens) token_counts_[threadIdx.x] = 0;
    if (threadIdx.x == 0) count_ = 0;
  }

  // Called by all threads. The list's order varies, which changes no row's logit.
  __device__ void find(const Screen& screen) {
    const int tokens = screen.ceilings.rows;
    if (threadIdx.x < tokens) cuts_[threadIdx.x] = pointer<ArgmaxKey>(screen.cuts)[threadIdx.x];
    const int runs =
        ceil_div<int>(ceil_div<int>(screen.ceilings.columns, kRunRows) - blockIdx.x, gridDim.x);
    const int packs_per_token = runs * kRunRows / kPack;
    const int packs = tokens * packs_per_token;

    for (int first = 0; first < packs; first += kLoadsInFlight * blockDim.x) {
      Ranks ranks[kLoadsInFlight];
      const auto for_each_pack = [&](auto use) {
#pragma unroll
        for (int slot = 0; slot < kLoadsInFlight; ++slot) {
          const int pack = first + slot * blockDim.x + threadIdx.x;
          if (pack < packs)
            use(ranks[slot], pack / packs_per_token, pack % packs_per_token * kPack);
        }
      };
      for_each_pack([&](Ranks& loaded, int token, int place) {
        loaded =
            *reinterpret_cast<const Ranks*>(pointer<uint16_t>(screen.ceilings.data) +
                                            token * screen.ceilings.row_stride + row_at(place));
      });
      if (first == 0) __syncthreads();  // for the cuts, which have travelled with these loads
      for_each_pack([&](const Ranks& loaded, int token, int place) {
        if (highest(loaded) >= cuts_[token] >> 32)
          admit(loaded, token, place, screen.ceilings.columns);
      });
    }
    __syncthreads();

    if (screen.survivors && threadIdx.x <= tokens) {
      atomicAdd(pointer<unsigned long long>(screen.survivors) + threadIdx.x,
                threadIdx.x < tokens ? token_counts_[threadIdx.x] : count_);
    }
  }

  __device__ int count() const { return count_; }
  __device__ int row(int index) const { return row_at(places_[index]); }
  // So that a guess does not depend on the rest of the batch. Tokens 32 apart share a bit.
  __device__ uint32_t token_bits(int index) const { return token_bits_[places_[index]]; }
  __device__ static uint32_t bit_of(int token) { return 1u << token % 32; }

 private:
  static constexpr int kPack = 8;
  static constexpr int kLoadsInFlight = 8;
  using Ranks = Pack<uint16_t, kPack>;

  __device__ static int row_at(int place) {
    return (place / kRunRows * gridDim.x + blockIdx.x) * kRunRows + place % kRunRows;
  }

  __device__ static uint32_t highest(const Ranks& ranks) {
    const uint32_t pair = __vmaxu2(__vmaxu2(ranks.words[0], ranks.words[1]),
                                   __vmaxu2(ranks.words[2], ranks.words[3]));
    return max(pair >> 16, pair & 0xffff);
  }

  __device__ void admit(const Ranks& ranks, int token, int first_place, int rows) {
    const int first_row = row_at(first_place);
    uint32_t passed = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      passed |= (first_row + i < rows && make_key(ranks.get(i), first_row + i) >= cuts_[token])
                << i;
    }
    atomicAdd(&token_counts_[token], __popc(passed));
    for (; passed; passed &= passed - 1) {
      const int place = first_place + __ffs(passed) - 1;
      if (atomicOr(&token_bits_[place], bit_of(token)) == 0) places_[atomicAdd(&count_, 1)] = place;
    }
  }

  ArgmaxKey cuts_[kMaxTokens];
  uint32_t token_bits_[kShareRows];
  uint16_t places_[kShareRows];
  int token_counts_[kMaxTokens];
  int count_;
};

}  // namespace mtp::screen
