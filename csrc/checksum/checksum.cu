// Sums many tensors in one read of them. mtp_ops/runtime/checksum.py describes the sum, and has the
// same arithmetic in PyTorch.
#include <climits>

#include "common/warp.cuh"

namespace mtp {
namespace {

using Word = unsigned long long;

constexpr int kThreads = 256;
constexpr int kThreadWords = kVectorSize<Word>;
constexpr int kRowWords = kThreads * kThreadWords;
constexpr int kRowBytes = kThreads * kVectorBytes;
constexpr int kFoldBits = 29;
constexpr int kLoadsInFlight = 8;
constexpr int kBlockRows = 4 * kLoadsInFlight;
constexpr int64_t kBlockBytes = kBlockRows * kRowBytes;
// The tensors' addresses travel with the launch, whose arguments may take 4 KB.
constexpr int kMaxTensors = 200;

struct ChecksumParams {
  Word* sums;
  int count;
  int first_blocks[kMaxTensors];
  Address data[kMaxTensors];
  int64_t bytes[kMaxTensors];
};
static_assert(sizeof(ChecksumParams) <= 4096);

// PyTorch has only the shift that keeps the sign.
__device__ Word shift_right(Word word, int bits) { return static_cast<int64_t>(word) >> bits; }

// The columns have the first factors, and the rows have the rest.
__device__ Word factor(int64_t index) {
  Word mixed = (index + 1) * 0x2545f4914f6cdd1dull;
  mixed = (mixed ^ shift_right(mixed, 32)) * 0x5851f42d4c957f2dull;
  return (mixed ^ shift_right(mixed, 32)) | 1;
}

__device__ Word fold(Word word) { return word + shift_right(word, kFoldBits); }

// Reads a word at any alignment, with zeros past the tensor's end.
__device__ Word load_bytes(const uint8_t* data, int64_t at, int64_t bytes) {
  Word word = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Word); ++i) {
    if (at + i < bytes) word |= Word{data[at + i]} << CHAR_BIT * i;
  }
  return word;
}

// An empty tensor has the same first block as the next one, so the last match is the right one.
__device__ int tensor_of_block(const ChecksumParams& p) {
  int low = 0;
  for (int high = p.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (p.first_blocks[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// A block takes some rows of one tensor, and a thread takes the same two columns of each.
__global__ void __launch_bounds__(kThreads)
    checksum_kernel(const __grid_constant__ ChecksumParams p) {
  __shared__ Word warp_sums[kThreads / kWarpSize];
  const int tensor = tensor_of_block(p);
  const uint8_t* data = pointer<uint8_t>(p.data[tensor]);
  const int64_t bytes = p.bytes[tensor];
  const bool is_aligned = p.data[tensor] % kVectorBytes == 0;
  int64_t row = int64_t{blockIdx.x - p.first_blocks[tensor]} * kBlockRows;
  const int64_t end = min(row + kBlockRows, ceil_div<int64_t>(bytes, kRowBytes));
  const int64_t vector_end = is_aligned ? min(end, bytes / kRowBytes) : 0;
  const auto offset_in = [](int64_t row) { return row * kRowBytes + threadIdx.x * kVectorBytes; };

  Word left = 0, right = 0;
  const auto add = [&](const ulonglong2& words, int64_t row) {
    const Word row_factor = factor(kRowWords + row);
    left += fold(words.x) * row_factor;
    right += fold(words.y) * row_factor;
  };
  wait_for_previous_launch();
  for (; row + kLoadsInFlight <= vector_end; row += kLoadsInFlight) {
    ulonglong2 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      loaded[i] = *reinterpret_cast<const ulonglong2*>(data + offset_in(row + i));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) add(loaded[i], row + i);
  }
#pragma unroll 1
  for (; row < end; ++row) {
    const int64_t at = offset_in(row);
    add({load_bytes(data, at, bytes), load_bytes(data, at + sizeof(Word), bytes)}, row);
  }

  const int column = threadIdx.x * kThreadWords;
  const Word sum = warp_sum(left * factor(column) + right * factor(column + 1));
  if (lane() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    Word total = 0;
    for (const Word each : warp_sums) total += each;
    atomicAdd(p.sums + tensor, total);
  }
}

}  // namespace

void checksum(const CudaStream& stream, const std::vector<Address>& data,
              const std::vector<int64_t>& bytes, Address sums) {
  require(data.size() == bytes.size(), "checksum needs a size for each address");
  for (size_t next = 0; next < data.size();) {
    ChecksumParams params{pointer<Word>(sums) + next};
    int64_t blocks = 0;
    for (; next < data.size() && params.count < kMaxTensors; ++next, ++params.count) {
      require(data[next] || !bytes[next], "checksum got a tensor that has no memory of its own");
      params.first_blocks[params.count] = blocks;
      params.data[params.count] = data[next];
      params.bytes[params.count] = bytes[next];
      blocks += ceil_div(bytes[next], kBlockBytes);
    }
    if (blocks) launch(stream, {dim3(blocks), kThreads}, checksum_kernel, params);
  }
}

}  // namespace mtp
