// Hopper's instructions: mbarrier, the tensor copy engine (TMA) and wgmma.
#pragma once

#include <cuda.h>

#include <cuda/std/type_traits>

#include "gemm/weight_stream/tile.cuh"

namespace mtp::hopper {

constexpr int kSwizzleAlignment = 8 * kKTileBytes;
constexpr int kBarrierBytes = 8;

__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes the writes to shared memory that this thread can see visible to the copy engine and to
// wgmma.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void wait(uint32_t barrier, int parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!done);
}

__device__ inline uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ inline void load_bytes(uint32_t destination, const void* source, int bytes,
                                  uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Parts of the box outside the matrix arrive as zeros, and count towards the barrier's bytes.
__device__ inline void load_box(uint32_t destination, const CUtensorMap& map, int row, int column,
                                uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// This is the same for a map of several K-tiles.
__device__ inline void load_k_tiles(uint32_t destination, const CUtensorMap& map, int row,
                                    int k_tile, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
      "l"(&map), "r"(0), "r"(row), "r"(k_tile), "r"(barrier)
      : "memory");
}

// Copies a box to the same places in several blocks of a cluster, with a bit of `ranks` for each.
__device__ inline void multicast_box(uint32_t destination, const CUtensorMap& map, int row,
                                     int column, uint32_t barrier, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(ranks)
      : "memory");
}

__device__ inline void arrive_in_block(uint32_t barrier, int cluster_rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(cluster_rank)
      : "memory");
}

// wgmma's view of a K-tile: rows of 128 swizzled bytes, in groups of eight.
__device__ inline uint64_t k_tile_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;
  constexpr uint64_t kGroupStride = uint64_t{8 * kKTileBytes / 16} << 32;
  constexpr uint64_t kLeadingOffset = 1ull << 16;
  return kSwizzle128 | kGroupStride | kLeadingOffset | (address & 0x3ffff) >> 4;
}

// This views the same K-tile with its rows as the terms of a sum. A product then spans one swizzle
// by two groups of rows, so the only stride that counts is that between the groups.
__device__ inline uint64_t transposed_descriptor(uint32_t address) {
  constexpr uint64_t kLeadingOffset = uint64_t{8 * kKTileBytes / 16} << 16;
  return (k_tile_descriptor(address) & ~(0x3fffull << 16)) | kLeadingOffset;
}

__device__ inline uint64_t skip_bytes(uint64_t descriptor, uint32_t bytes) {
  return descriptor + (bytes >> 4);
}

// The compiler does not know that wgmma writes its registers later, so keep it from moving them.
template <int kTokens>
__device__ void pin(TileSums<kTokens>& sums) {
#pragma unroll
  for (float& sum : sums.value) asm volatile("" : "+f"(sum)::"memory");
}

template <int kTokens>
__device__ void pin(TileSums<kTokens, int32_t>& sums) {
#pragma unroll
  for (int32_t& sum : sums.value) asm volatile("" : "+r"(sum)::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// clang-format off
#define MTP_SUMS_4(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define MTP_SUMS_8(kind, i) MTP_SUMS_4(kind, i), MTP_SUMS_4(kind, i + 4)
#define MTP_SUMS_16(kind, i) MTP_SUMS_8(kind, i), MTP_SUMS_8(kind, i + 8)
#define MTP_SUMS_32(kind, i) MTP_SUMS_16(kind, i), MTP_SUMS_16(kind, i + 16)
#define MTP_SUMS_64(kind, i) MTP_SUMS_32(kind, i), MTP_SUMS_32(kind, i + 32)
#define MTP_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MTP_NAMES_16 MTP_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MTP_NAMES_32 MTP_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MTP_NAMES_64 MTP_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MTP_WGMMA(type, tokens, count, descriptors)                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type \
               " {" MTP_NAMES_##count "}, " descriptors ", 1, 1, 1, 0, 0;"          \
               : MTP_SUMS_##count("+f", 0) : "l"(weights), "l"(activations))
#define MTP_WGMMA_OF(type)                                        \
  if constexpr (kTokens == 16) MTP_WGMMA(type, 16, 8, "%8, %9");    \
  if constexpr (kTokens == 32) MTP_WGMMA(type, 32, 16, "%16, %17"); \
  if constexpr (kTokens == 64) MTP_WGMMA(type, 64, 32, "%32, %33"); \
  if constexpr (kTokens == 128) MTP_WGMMA(type, 128, 64, "%64, %65")
#define MTP_INTEGER_WGMMA(tokens, count, operands, ...)                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k32.s32.s8.s8" \
               " {" MTP_NAMES_##count "}, " operands ", 1;"                \
               : MTP_SUMS_##count("+r", 0) : __VA_ARGS__, "l"(activations))
#define MTP_FRAGMENTS "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3])
#define MTP_REGISTER_WGMMA(type, tokens, count, operands, by_rows)                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type \
               " {" MTP_NAMES_##count "}, " operands ", 1, 1, 1, " #by_rows ";"         \
               : MTP_SUMS_##count("+f", 0) : MTP_FRAGMENTS, "l"(activations))
#define MTP_REGISTER_WGMMA_OF(type)                                                          \
  if constexpr (kTokens == 64) MTP_REGISTER_WGMMA(type, 64, 32, "{%32, %33, %34, %35}, %36", 0); \
  if constexpr (kTokens == 128) MTP_REGISTER_WGMMA(type, 128, 64, "{%64, %65, %66, %67}, %68", 0)
// clang-format on

// sums += weights [64, 16] times activations [kTokens, 16] transposed, by the four warps of a
// group.
template <typename T, int kTokens>
__device__ void multiply(TileSums<kTokens>& sums, uint64_t weights, uint64_t activations) {
  static_assert(kTokens == 16 || kTokens == 32 || kTokens == 64 || kTokens == 128);
  float* d = sums.value;
  if constexpr (cuda::std::is_same_v<T, __half>) {
    MTP_WGMMA_OF("f16");
  } else {
    MTP_WGMMA_OF("bf16");
  }
}

// This form takes the weights in registers, which must not change until the product has ended.
template <typename T, int kTokens>
__device__ void multiply(TileSums<kTokens>& sums, const uint32_t (&weights)[4],
                         uint64_t activations) {
  static_assert(kTokens == 64 || kTokens == 128);
  float* d = sums.value;
  if constexpr (cuda::std::is_same_v<T, __half>) {
    MTP_REGISTER_WGMMA_OF("f16");
  } else {
    MTP_REGISTER_WGMMA_OF("bf16");
  }
}

// sums += weights [64, 16] times 16 rows of a K-tile, from a transposed_descriptor.
template <typename T>
__device__ void multiply_by_rows(TileSums<64>& sums, const uint32_t (&weights)[4],
                                 uint64_t activations) {
  float* d = sums.value;
  if constexpr (cuda::std::is_same_v<T, __half>) {
    MTP_REGISTER_WGMMA("f16", 64, 32, "{%32, %33, %34, %35}, %36", 1);
  } else {
    MTP_REGISTER_WGMMA("bf16", 64, 32, "{%32, %33, %34, %35}, %36", 1);
  }
}

// This multiplies int8 [64, 32] by [kTokens, 32] transposed.
template <typename T, int kTokens>
__device__ void multiply(TileSums<kTokens, int32_t>& sums, uint64_t weights, uint64_t activations) {
  static_assert(kTokens == 16 || kTokens == 32 || kTokens == 64 || kTokens == 128);
  int32_t* d = sums.value;
  if constexpr (kTokens == 16) MTP_INTEGER_WGMMA(16, 8, "%8, %9", "l"(weights));
  if constexpr (kTokens == 32) MTP_INTEGER_WGMMA(32, 16, "%16, %17", "l"(weights));
  if constexpr (kTokens == 64) MTP_INTEGER_WGMMA(64, 32, "%32, %33", "l"(weights));
  if constexpr (kTokens == 128) MTP_INTEGER_WGMMA(128, 64, "%64, %65", "l"(weights));
}

// This is the form with registers for int8.
template <int kTokens>
__device__ void multiply(TileSums<kTokens, int32_t>& sums, const uint32_t (&weights)[4],
                         uint64_t activations) {
  static_assert(kTokens == 16 || kTokens == 32 || kTokens == 64);
  int32_t* d = sums.value;
  if constexpr (kTokens == 16) MTP_INTEGER_WGMMA(16, 8, "{%8, %9, %10, %11}, %12", MTP_FRAGMENTS);
  if constexpr (kTokens == 32)
    MTP_INTEGER_WGMMA(32, 16, "{%16, %17, %18, %19}, %20", MTP_FRAGMENTS);
  if constexpr (kTokens == 64)
    MTP_INTEGER_WGMMA(64, 32, "{%32, %33, %34, %35}, %36", MTP_FRAGMENTS);
}

}  // namespace mtp::hopper
