// The tcgen05 instructions, for one block or for a pair. Their sums lie in tensor memory, whose addresses have
// a lane in the upper half and a column in the lower.
#pragma once

#include "cute/arch/mma_sm100_desc.hpp"

namespace ucutlass {

enum class MmaKind { kF16, kTf32, kF8, kF4, kI8 };

// Config has kBlocks, kKind and kFormat, one block's tile kM x kN, and kKMajorA and kKMajorB.
template <class Config>
struct TensorCores {
  static constexpr int kBlocks = Config::kBlocks;

#define UCUTLASS_TCGEN05(name, rest, ...) \
  asm volatile("tcgen05." name ".cta_group::%0" rest ";" ::"n"(kBlocks), ##__VA_ARGS__ : "memory")

  // One whole warp of each block calls these two.
  static __device__ __forceinline__ void allocate(uint32_t* address, int columns) {
    UCUTLASS_TCGEN05("alloc", ".sync.aligned.shared::cta.b32 [%1], %2",
                     "r"(uint32_t(__cvta_generic_to_shared(address))), "r"(columns));
    UCUTLASS_TCGEN05("relinquish_alloc_permit", ".sync.aligned");
  }
  static __device__ __forceinline__ void free(uint32_t address, int columns) {
    UCUTLASS_TCGEN05("dealloc", ".sync.aligned.b32 %1, %2", "r"(address), "r"(columns));
  }

  // Arrives at this barrier in each block, once all products that the thread has started are complete.
  static __device__ __forceinline__ void commit(void const* barrier) {
    uint32_t const at = __cvta_generic_to_shared(barrier);
    if constexpr (kBlocks == 1) {
      UCUTLASS_TCGEN05("commit", ".mbarrier::arrive::one.shared::cluster.b64 [%1]", "r"(at));
    } else {
      UCUTLASS_TCGEN05("commit", ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%1], %2",
                       "r"(at), "h"(uint16_t(0b11)));
    }
  }

#undef UCUTLASS_TCGEN05

  static __device__ __forceinline__ uint32_t instruction() {
    cute::UMMA::InstrDescriptor fields{};
    fields.a_format_ = fields.b_format_ = uint8_t(Config::kFormat);
    fields.c_format_ = uint8_t(Config::kKind == MmaKind::kI8 ? cute::UMMA::CFormat::S32 : cute::UMMA::CFormat::F32);
    fields.a_major_ = !Config::kKMajorA, fields.b_major_ = !Config::kKMajorB;
    fields.m_dim_ = kBlocks * Config::kM / 16, fields.n_dim_ = Config::kN / 8;
    return fields.desc_;
  }

  // One thread starts a product over 32 bytes of K. Each block of a pair has its rows of A and half of B.
  static __device__ __forceinline__ void multiply(uint32_t sums, uint64_t a, uint64_t b, bool adds) {
#define UCUTLASS_MMA(kind)                                                                                       \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; tcgen05.mma.cta_group::%0.kind::" kind " [%1], %2, %3, %4, p;}" \
               :                                                                                                 \
               : "n"(kBlocks), "r"(sums), "l"(a), "l"(b), "r"(instruction()), "r"(int(adds))                     \
               : "memory")
    if constexpr (Config::kKind == MmaKind::kF16) UCUTLASS_MMA("f16");
    if constexpr (Config::kKind == MmaKind::kTf32) UCUTLASS_MMA("tf32");
    if constexpr (Config::kKind == MmaKind::kF8) UCUTLASS_MMA("f8f6f4");
    if constexpr (Config::kKind == MmaKind::kI8) UCUTLASS_MMA("i8");
#undef UCUTLASS_MMA
  }
};

// A warp starts to read 16 lanes by 32 columns, in the order of a strip.
__device__ __forceinline__ void start_reading_sums(uint32_t* w, uint32_t address) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]), "=r"(w[4]), "=r"(w[5]), "=r"(w[6]), "=r"(w[7]), "=r"(w[8]),
        "=r"(w[9]), "=r"(w[10]), "=r"(w[11]), "=r"(w[12]), "=r"(w[13]), "=r"(w[14]), "=r"(w[15])
      : "r"(address)
      : "memory");
}

// The words pass through an empty statement, so that no use of them moves above the wait.
template <int Count>
__device__ __forceinline__ void read_sums(uint32_t (&words)[Count], uint32_t address) {
#pragma unroll
  for (int i = 0; i < Count; i += 16) start_reading_sums(words + i, address + 2 * i);
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
  for (uint32_t& word : words) asm volatile("" : "+r"(word));
}

// A barrier orders two threads' tcgen05 instructions only between these fences.
__device__ __forceinline__ void fence_before_barrier() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
__device__ __forceinline__ void fence_after_barrier() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace ucutlass
