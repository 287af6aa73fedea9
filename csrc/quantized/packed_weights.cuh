// Reads quantised weights from the records that mtp_ops/ops/quantized/records.py describes.
//
// Each weight is rounded exactly as the reference rounds it. So a prefill, which expands the
// weights for torch's matmul, and a step differ only in the order of their sums.
#pragma once

#include "gemm/portable/fragments.cuh"
#include "quantized/codes.cuh"

namespace mtp::portable {

// Where the scales have the type T of the result, one 16-bit product makes a pair of weights.
// Otherwise, without kShortProducts, the products are taken in fp32.
template <typename T, typename Code, bool kShortProducts>
struct PackedWeights {
  using Element = T;
  using Layout = RecordLayout;

  static constexpr int kLaneBytes = kLaneColumns * Code::kBits / 8;
  static constexpr int kCodeBytes = kHalves * kLaneRows * kWarpSize * kLaneBytes;
  static constexpr int kCopyBytes = kWarpSize * kVectorBytes;

  class Cursor {
   public:
    __device__ Cursor(const Layout& layout, const PortableWeight& weight, int tile, int step,
                      uint32_t destination)
        : source_(pointer<uint8_t>(weight.data) + tile * weight.pitch_bytes +
                  int64_t{step} * layout.step_bytes + lane() * kVectorBytes),
          destination_(kept(destination + lane() * kVectorBytes)),
          bytes_(kept(layout.step_bytes - lane() * kVectorBytes)) {}

    __device__ void copy_next(const Layout& layout, int steps, uint32_t offset, uint64_t policy) {
      // What follows the codes never needs more than two copies.
#pragma unroll
      for (int at = 0; at < kCodeBytes + 2 * kCopyBytes; at += kCopyBytes) {
        if (at < kCodeBytes || at < bytes_)
          copy_async(destination_ + offset + at, source_ + at, policy);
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
          codes_(kept(record + lane() * kLaneBytes)),
          global_scale_(record + layout.global_scale_at) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int group = lane_column(half) >> layout.log2_group_size;
        const int row = lane_row() * kLaneRows;
        scales_[half] = kept(record + kCodeBytes + group * layout.group_scale_bytes +
                             row * layout.row_scale_bytes);
        if constexpr (kHasZeroPoints)
          zero_points_[half] = kept(record + layout.zero_points_at + group * kTileRows + row);
      }
    }

    __device__ Fragments load(uint32_t offset, int half) const {
      const Scales scales = load_scales(offset, half);
      uint32_t zero_points = Uint4::kSymmetricZeroPoints;
      if (kHasZeroPoints && layout_.zero_points_at)
        zero_points = load_shared<uint16_t>(zero_points_[half] + offset);
      Fragments weights;
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const auto codes = load_shared<Pack<uint8_t, kLaneBytes>>(
            codes_ + offset + (half * kLaneRows + row) * kWarpSize * kLaneBytes);
        const uint32_t zero_point = Uint4::zero_point<Value>(zero_points, row);
#pragma unroll
        for (int i = 0; i < kLaneColumns / 2; ++i) {
          const auto values = Code::template pair<Value>(codes.words, i, zero_point);
          weights.rows[row].words[i] = scaled(values, scales, row);
        }
      }
      return weights;
    }

   private:
    static constexpr bool kHasZeroPoints = cuda::std::is_same_v<Code, Uint4>;
    using Value = cuda::std::conditional_t<kShortProducts, T, __half>;
    using Scales = cuda::std::conditional_t<kShortProducts, PairOf<T>, float2>;

    // Returns the scales of the lane's two rows. Those of 8-bit codes are always plain fp32.
    __device__ Scales load_scales(uint32_t offset, int half) const {
      const uint32_t stored = scales_[half] + offset;
      if constexpr (kShortProducts) {
        return pair_from<Scales>(load_shared<uint32_t>(stored));
      } else {
        float factor = Code::kShortfall;
        if (Code::kBits == 4 && layout_.global_scale_at)
          factor *= load_shared<float>(global_scale_ + offset);
        const float2 scales = Code::kBits == 4 ? widened(stored) : load_shared<float2>(stored);
        return {scales.x * factor, scales.y * factor};
      }
    }

    __device__ float2 widened(uint32_t scales) const {
      if (layout_.scale_type == ScaleType::kE4m3) {
        const uint32_t both = load_shared<uint16_t>(scales);
        const float2 small = __half22float2(E4m3::pair<__half>(&both, 0, 0));
        return {small.x * E4m3::kShortfall, small.y * E4m3::kShortfall};
      }
      if (layout_.scale_type == ScaleType::kFloat32) return load_shared<float2>(scales);
      const uint32_t both = load_shared<uint32_t>(scales);
      return layout_.scale_type == ScaleType::kFloat16
                 ? __half22float2(pair_from<__half2>(both))
                 : __bfloat1622float2(pair_from<__nv_bfloat162>(both));
    }

    __device__ static uint32_t scaled(PairOf<Value> values, Scales scales, int row) {
      if constexpr (kShortProducts) {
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
    uint32_t codes_, global_scale_, scales_[kHalves], zero_points_[kHalves];  // addresses
  };
};

// Calls `body` with a value of the PackedWeights that read such records into `dtype`.
template <typename Body>
void dispatch_records(DType dtype, const RecordLayout& layout, Body&& body) {
  dispatch_16_bits(dtype, [&](auto element) {
    using T = decltype(element);
    if (layout.code_type == CodeType::kE4m3) return body(PackedWeights<T, E4m3, false>{});
    if (layout.code_type == CodeType::kE2m1) return body(PackedWeights<T, E2m1, false>{});
    const auto own = dtype == DType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16;
    if (layout.scale_type == own && !layout.global_scale_at)
      return body(PackedWeights<T, Uint4, true>{});
    body(PackedWeights<T, Uint4, false>{});
  });
}

}  // namespace mtp::portable
