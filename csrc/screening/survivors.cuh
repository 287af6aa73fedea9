// A block's list of the rows whose ceiling reaches some token's cut.
#pragma once

#include "screening/screen.cuh"

namespace mtp::screen {

// Rows are dealt to the blocks run by run, because likely tokens tend to have neighbouring ids.
// This is the most that a block gets, and there is room to list them all.
constexpr int kShareRows = 2048;
constexpr int kShareRuns = kShareRows / kRunRows;
constexpr int kMaxTokens = 64;

// This lies in shared memory.
class Survivors {
 public:
  // All threads call this, and their number is a power of two from 256. It waits for the launch
  // that finds the cuts. The list's order varies, which changes no row's logit.
  __device__ void find(const Screen& screen) {
    const int tokens = screen.tokens, rows = screen.codes.rows;
    const int runs = ceil_div<int>(ceil_div(rows, kRunRows) - blockIdx.x, gridDim.x);

    // A thread has one token and one half of each of its runs.
    const int run_shift = 32 - __clz(kPacksPerRun * tokens - 1);
    const int run_step = blockDim.x >> run_shift;
    const int pack = threadIdx.x & ((1 << run_shift) - 1);
    const int token = pack / kPacksPerRun;
    Ranks ranks[kLoadsInFlight];
    const auto for_each_run = [&](int first, auto use) {
#pragma unroll
      for (int slot = 0; slot < kLoadsInFlight; ++slot) {
        const int run = first + slot * run_step + (threadIdx.x >> run_shift);
        if (run < runs && token < tokens) use(ranks[slot], run);
      }
    };
    const auto load = [&](Ranks& loaded, int run) {
      const int64_t stored_run = run * gridDim.x + blockIdx.x;
      // The load bypasses L1, since the first loads come before the wait.
      loaded = cuda::std::bit_cast<Ranks>(
          __ldcg(pointer<uint4>(screen.ceilings) + stored_run * tokens * kPacksPerRun + pack));
    };

    for_each_run(0, load);
    if (threadIdx.x < kSharePacks) needed_[threadIdx.x] = 0;
    if (threadIdx.x < kMaxTokens) token_counts_[threadIdx.x] = 0;
    if (threadIdx.x == 0) count_ = 0;
    __syncthreads();
    wait_for_previous_launch();

    // A stale copy rules nothing out. This is a mask, so that neither load waits for the other.
    const ArgmaxKey if_current = ArgmaxKey{*pointer<uint32_t>(screen.stale)} - 1;
    const ArgmaxKey cut = pointer<ArgmaxKey>(screen.cuts)[min(token, tokens - 1)] & if_current;
    int passes = 0;
    for (int first = 0; first < runs; first += kLoadsInFlight * run_step) {
      if (first > 0) for_each_run(first, load);
      for_each_run(first, [&](const Ranks& loaded, int run) {
        const int own_pack = run * kPacksPerRun + pack % kPacksPerRun;
        const uint32_t passed =
            highest(loaded) < cut >> 32 ? 0 : reaching(loaded, cut, own_pack, rows);
        passed_[run][pack] = passed;
        if (passed) atomicOr(&needed_[own_pack], passed);
        passes += __popc(passed);
      });
    }
    if (passes) atomicAdd(&token_counts_[token], passes);
    __syncthreads();
    if (threadIdx.x < kSharePacks) list_pack(threadIdx.x);
    __syncthreads();

    if (screen.survivors && threadIdx.x <= tokens) {
      atomicAdd(pointer<unsigned long long>(screen.survivors) + threadIdx.x,
                threadIdx.x < tokens ? token_counts_[threadIdx.x] : count_);
    }
  }

  __device__ int count() const { return count_; }
  __device__ int row(int index) const { return row_at(places_[index]); }
  __device__ bool any_of(int token) const { return token_counts_[token] > 0; }
  __device__ bool is_for(int index, int token) const {
    const int place = places_[index];
    const int pack = token * kPacksPerRun + place / kPack % kPacksPerRun;
    return passed_[place / kRunRows][pack] >> place % kPack & 1;
  }

 private:
  static constexpr int kPack = 8;
  static constexpr int kPacksPerRun = kRunRows / kPack;
  static constexpr int kSharePacks = kShareRuns * kPacksPerRun;
  static constexpr int kLoadsInFlight = 8;
  using Ranks = Pack<uint16_t, kPack>;

  // A place counts this block's ceilings of one token, in the order that they are stored.
  __device__ static int row_at(int place) {
    return (place / kRunRows * gridDim.x + blockIdx.x) * kRunRows + place % kRunRows / 2 +
           place % 2 * kRunWords;
  }

  __device__ static uint32_t highest(const Ranks& ranks) {
    const uint32_t pair = __vmaxu2(__vmaxu2(ranks.words[0], ranks.words[1]),
                                   __vmaxu2(ranks.words[2], ranks.words[3]));
    return max(pair >> 16, pair & 0xffff);
  }

  // Returns a bit for each of a pack's rows.
  __device__ static uint32_t reaching(const Ranks& ranks, ArgmaxKey cut, int pack, int rows) {
    const int first_row = row_at(pack * kPack);
    uint32_t passed = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int row = first_row + i / 2 + i % 2 * kRunWords;
      passed |= (row < rows && make_key(ranks.get(i), row) >= cut) << i;
    }
    return passed;
  }

  __device__ void list_pack(int pack) {
    uint32_t rows = needed_[pack];
    if (!rows) return;
    for (int index = atomicAdd(&count_, __popc(rows)); rows; rows &= rows - 1) {
      places_[index++] = pack * kPack + __ffs(rows) - 1;
    }
  }

  uint8_t passed_[kShareRuns][kMaxTokens * kPacksPerRun];
  uint32_t needed_[kSharePacks];  // passed_, over all tokens
  uint16_t places_[kShareRows];
  int token_counts_[kMaxTokens];
  int count_;
};

}  // namespace mtp::screen
