// Reads quantised weights from the records that mtp_ops/ops/quantized/records.py describes.
//
// Each weight is rounded exactly as the reference rounds it. So a prefill, which expands the
// weights for torch's matmul, and a step differ only in the order of their sums.
#pragma once

#include "gemm/register_stream/fragments.cuh"
#include "quantized/codes.cuh"

namespace mtp::registers {

// Where the scales have the type T of the result, one 16-bit product makes a pair of weights.
// Otherwise, without kScalesInT, the products are taken in fp32. Without kSmallGroups, a row
// has one scale in a step.
template <typename T, typename Code, bool kSmallGroups, bool kScalesInT = false>
struct PackedWeights {
  using Element = T;
  using Layout = RecordLayout;

  static constexpr int kCodeBytes = kTileRows * kStepColumns * Code::kBits / 8;
  static constexpr int kCopyBytes = kWarpSize * kVectorBytes;

  class Cursor {
   public:
    __device__ Cursor(const Layout& layout, const StreamedWeight& weight, int tile, int step,
                      uint32_t destination)
        : source_(pointer<uint8_t>(weight.data) + tile * weight.pitch_bytes +
                  int64_t{step} * layout.step_bytes + lane() * kVectorBytes),
          destination_(in_register(destination + lane() * kVectorBytes)),
          bytes_(in_register(layout.step_bytes - lane() * kVectorBytes)) {}

    __device__ void copy_next(const Layout& layout, int steps, uint32_t offset) {
      // What follows the codes never needs more than two copies.
#pragma unroll
      for (int at = 0; at < kCodeBytes + (1 + kSmallGroups) * kCopyBytes; at += kCopyBytes) {
        if (at < kCodeBytes || at < bytes_) copy_async(destination_ + offset + at, source_ + at);
      }
      source_ += steps * layout.step_bytes;
    }

   private:
    const uint8_t* source_;
    uint32_t destination_;
    int bytes_;  // from this lane's first vector on
  };

  class Reader {
   public:
    __device__ Reader(const Layout& layout, uint32_t record)
        : layout_(layout),
          codes_(in_register(record + lane() * kVectorBytes)),
          scales_(
              in_register(record + kCodeBytes + lane_row() * kLaneRows * layout.row_scale_bytes)),
          zero_points_(in_register(record + layout.zero_points_at + lane_row() * kLaneRows)),
          global_scale_(record + layout.global_scale_at) {}

    __device__ Fragments load(uint32_t offset) const {
      // A lane's vectors hold its upper row's codes, and then its lower row's.
      constexpr int kVectors = kCodeBytes / kCopyBytes, kRowWords = kVectors * kQuad / kLaneRows;
      Quad vectors[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        vectors[i] = load_shared<Quad>(codes_ + offset + i * kCopyBytes);
      uint32_t codes[kLaneRows][kRowWords];
      memcpy(codes, vectors, sizeof(codes));

      float factor = Code::kBiasFactor;
      if (cuda::std::is_same_v<Code, E2m1> && layout_.global_scale_at)
        factor *= load_shared<float>(global_scale_ + offset);
      Group group;
      Fragments weights;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int column = slice * kStepColumns / kSlices;
        if (slice == 0 || kSmallGroups)
          group = load_group(offset, column >> layout_.log2_group_size, factor);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = i % kLaneRows, pair = i / kLaneRows;
          const auto values =
              Code::template pair<Value>(codes[row], 2 * slice + pair, group.zero_points[row]);
          weights.at(slice, row, pair) = scaled(values, group.scales, row);
        }
      }
      return weights;
    }

   private:
    using Value = cuda::std::conditional_t<kScalesInT, T, __half>;
    using Scales = cuda::std::conditional_t<kScalesInT, PairOf<T>, float2>;

    // These are for the lane's two rows.
    struct Group {
      Scales scales;
      uint32_t zero_points[kLaneRows];
    };

    // The scales of 8-bit codes are always fp32.
    __device__ Group load_group(uint32_t offset, int index, float factor) const {
      uint32_t both = Uint4::kSymmetricZeroPoints;
      if (cuda::std::is_same_v<Code, Uint4> && layout_.zero_points_at)
        both = load_shared<uint16_t>(zero_points_ + offset + index * kTileRows);
      Group group{{}, {Uint4::zero_point<Value>(both, 0), Uint4::zero_point<Value>(both, 1)}};
      const uint32_t stored = scales_ + offset + index * layout_.group_scale_bytes;
      if constexpr (kScalesInT) {
        group.scales = pair_from<Scales>(load_shared<uint32_t>(stored));
      } else {
        const float2 scales = Code::kBits == 4 ? widened(stored) : load_shared<float2>(stored);
        group.scales = {scales.x * factor, scales.y * factor};
      }
      return group;
    }

    // Those of e2m1 codes are always e4m3.
    __device__ float2 widened(uint32_t scales) const {
      if constexpr (cuda::std::is_same_v<Code, E2m1>) {
        const uint32_t both = load_shared<uint16_t>(scales);
        const __half2 small = E4m3::pair<__half>(&both, 0, 0);
        return __half22float2(small * __float2half2_rn(E4m3::kBiasFactor));
      }
      if (layout_.scale_type == ScaleType::kFloat32) return load_shared<float2>(scales);
      const uint32_t both = load_shared<uint32_t>(scales);
      return layout_.scale_type == ScaleType::kFloat16
                 ? __half22float2(pair_from<__half2>(both))
                 : __bfloat1622float2(pair_from<__nv_bfloat162>(both));
    }

    __device__ static uint32_t scaled(PairOf<Value> values, Scales scales, int row) {
      if constexpr (kScalesInT) {
        const T scale = row ? scales.y : scales.x;
        return word_from(__hmul2_rn(values, Scales(scale, scale)));
      } else {
        const float scale = row ? scales.y : scales.x;
        const float2 products{__low2float(values) * scale, __high2float(values) * scale};
        if constexpr (cuda::std::is_same_v<T, __half>) {
          return word_from(__float22half2_rn(products));
        } else {
          return word_from(__float22bfloat162_rn(products));
        }
      }
    }

    const Layout& layout_;
    uint32_t codes_, scales_, zero_points_, global_scale_;  // addresses
  };
};

// Calls `body` with a value of the PackedWeights that read such records into `dtype`.
template <typename Fp8, typename Body>
void dispatch_records(DType dtype, const RecordLayout& layout, Body&& body) {
  dispatch_16_bits(dtype, [&](auto element) {
    using T = decltype(element);
    if (layout.code_type == CodeType::kE2m1) return body(PackedWeights<T, E2m1, true>{});
    const auto own = dtype == DType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16;
    const auto with_groups = [&](auto small) {
      if (layout.code_type == CodeType::kE4m3)
        return body(PackedWeights<T, Fp8, decltype(small)::value>{});
      if (layout.scale_type == own)
        return body(PackedWeights<T, Uint4, decltype(small)::value, true>{});
      body(PackedWeights<T, Uint4, decltype(small)::value>{});
    };
    1 << layout.log2_group_size < kStepColumns ? with_groups(std::true_type{})
                                               : with_groups(std::false_type{});
  });
}

}  // namespace mtp::registers
