// A tile of a product on Ampere and Ada: cp.async fills a ring of stages, and mma.sync multiplies from it.
// GEMM and convolution differ only in where a row of a k-tile comes from, and in where the sums go.
#pragma once

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/mma_sm80.hpp"

#include "elements.cuh"
#include "launch.cuh"

namespace ucutlass {

// 16 bytes of a row, of which the first `bytes` exist. The others read as zeros.
struct Chunk {
  void const* from;
  int bytes;
};

__device__ __forceinline__ int chunk_bytes(int64_t left) { return left < 0 ? 0 : left < 16 ? left : 16; }

__device__ __forceinline__ void copy_chunk(char* to, Chunk chunk) {
  uint32_t const address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(chunk.from), "r"(chunk.bytes)
               : "memory");
}

// Both operands are K-major. A k-tile's row is kRowBytes long, and a warp has kWarpM x kWarpN sums. With
// ScaleBytes, a stage ends in block scales, which the source's `scales` copy and apply.
template <class Config, int ScaleBytes = 0>
struct Sm80Tile {
  static constexpr int kM = Config::kM, kN = Config::kN, kRowBytes = Config::kRowBytes,
                       kStages = Config::kStages;
  static constexpr int kThreads = 32 * Config::kWarpsM * Config::kWarpsN;
  static constexpr int kWarpM = kM / Config::kWarpsM, kWarpN = kN / Config::kWarpsN;
  static constexpr int kChunks = kRowBytes / 16, kRowsAtOnce = kThreads / kChunks;
  static constexpr int kTurnsA = blocks_for(kM, kRowsAtOnce), kTurnsB = blocks_for(kN, kRowsAtOnce);
  static constexpr int kOperandBytes = (kM + kN) * kRowBytes, kStageBytes = kOperandBytes + ScaleBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  using Sum = std::remove_extent_t<typename Config::Mma::CRegisters>;
  // For each 16 x 8 block: two neighbours in a row, then those of the row 8 below, as in wgmma.
  Sum sums[kWarpM / 16][kWarpN / 8][4] = {};

  // The row and the byte within it that this thread copies in a turn.
  static __device__ __forceinline__ int copied_row(int turn) {
    return turn * kRowsAtOnce + threadIdx.x / kChunks;
  }
  static __device__ __forceinline__ int copied_byte() { return threadIdx.x % kChunks * 16; }
  // The first row and column of this thread's sums.
  static __device__ __forceinline__ int top() { return threadIdx.x / 32 / Config::kWarpsN * kWarpM; }
  static __device__ __forceinline__ int left() { return threadIdx.x / 32 % Config::kWarpsN * kWarpN; }

  // Spreads the eight rows of an ldmatrix over all banks.
  static __device__ __forceinline__ int swizzled(int row, int byte) {
    int const offset = row * kRowBytes + byte;
    return offset ^ (offset >> 7 & (kChunks - 1)) << 4;
  }

  static __device__ __forceinline__ void copy(char* stage, int row, Chunk chunk) {
    copy_chunk(stage + swizzled(row, copied_byte()), chunk);
  }

  template <class Source>
  static __device__ __forceinline__ void fill(char* stage, Source& source, bool is_needed) {
    if (is_needed) {
#pragma unroll
      for (int turn = 0; turn < kTurnsA; ++turn) {
        if (copied_row(turn) < kM) copy(stage, copied_row(turn), source.a(turn));
      }
#pragma unroll
      for (int turn = 0; turn < kTurnsB; ++turn) {
        if (copied_row(turn) < kN) copy(stage, kM + copied_row(turn), source.b(turn));
      }
      if constexpr (ScaleBytes != 0) source.scales.copy(stage + kOperandBytes);
      source.advance();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // A warp's operands for 32 bytes of K.
  struct Fragments {
    uint32_t a[kWarpM / 16][4], b[kWarpN / 16][4];

    static __device__ __forceinline__ void read(uint32_t (&to)[4], char const* from) {
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t const*>(from), to[0], to[1], to[2],
                                    to[3]);
      if constexpr (Config::kTf32) {
        // mma.sync would truncate.
#pragma unroll
        for (uint32_t& word : to) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
      }
    }

    __device__ __forceinline__ Fragments(char const* stage, int byte) {
      int const lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < kWarpM / 16; ++i)
        read(a[i], stage + swizzled(top() + i * 16 + lane % 16, byte + lane / 16 * 16));
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        read(b[j],
             stage + swizzled(kM + left() + j * 16 + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
      }
    }
  };

  __device__ __forceinline__ void multiply(Fragments const& rows, Fragments const& columns) {
#pragma unroll
    for (int i = 0; i < kWarpM / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpN / 8; ++j) {
        uint32_t const *a = rows.a[i], *b = columns.b[j / 2] + j % 2 * 2;
        Sum* s = sums[i][j];
        Config::Mma::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], b[0], b[1], s[0], s[1], s[2], s[3]);
      }
    }
  }

  // Source gives the chunks `a(turn)` and `b(turn)` of one k-tile, and goes on to the next by `advance`.
  template <class Source>
  __device__ __forceinline__ void run(Source& source, int k_tiles) {
    extern __shared__ __align__(128) char shared[];
    constexpr int kCount = sizeof sums / sizeof(float);
    // Tensor cores truncate their sums, so long ones move into these every kPromoteTiles.
    float totals[Config::kPromoteTiles ? kCount : 1] = {};
    Sum* const flat = &sums[0][0][0];
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage)
      fill(shared + stage * kStageBytes, source, stage < k_tiles);

#pragma unroll 1
    for (int tile = 0, read = 0, write = kStages - 1; tile < k_tiles; ++tile) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      // After this, every warp sees the new tile, and none still reads the last, whose stage is filled next.
      __syncthreads();
      fill(shared + write * kStageBytes, source, tile + kStages - 1 < k_tiles);
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += Config::kSplit ? 64 : 32) {
        Fragments const high(shared + read * kStageBytes, byte);
        if constexpr (Config::kSplit) {
          Fragments const low(shared + read * kStageBytes, byte + 32);
          multiply(high, low);
          multiply(low, high);
        }
        if constexpr (ScaleBytes == 0) multiply(high, high);
        else source.scales.multiply(*this, high, shared + read * kStageBytes + kOperandBytes, byte);
      }
      write = read;
      read = read + 1 == kStages ? 0 : read + 1;
      if constexpr (Config::kPromoteTiles != 0) {
        if ((tile + 1) % Config::kPromoteTiles) continue;
#pragma unroll
        for (int i = 0; i < kCount; ++i) totals[i] += flat[i], flat[i] = 0.f;
      }
    }
    if constexpr (Config::kPromoteTiles != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) flat[i] += totals[i];
    }
  }

  template <class Params>
  static int launch(void (*kernel)(Params), Params const& params, int64_t blocks, cudaStream_t stream) {
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    cudaError_t const status =
        allow_shared_memory<Sm80Tile>(reinterpret_cast<void const*>(kernel), kSharedBytes);
    if (status != cudaSuccess) return status;
    return ucutlass::launch(kernel, blocks, kThreads, kSharedBytes, stream, 1, params);
  }
};

}  // namespace ucutlass
