// Block scales for the GEMM of sm80_gemm.cuh, on the mma.sync of sm_120a that applies them.
#pragma once

#include "cute/arch/mma_sm120.hpp"

#include "block_scales.cuh"
#include "sm80_gemm.cuh"

namespace ucutlass {

// A stage holds the packed scales of A for its k-tile, and then those of B. Their runs have 8 rows.
template <class Config>
struct Sm120Scales {
  static constexpr int kM = Config::kM, kN = Config::kN, kRun = 8;
  // The bytes of K that a word of scales covers, and the words of one row in a k-tile.
  static constexpr int kCovered = 4 * Config::Format::kGroupBytes, kWords = Config::kRowBytes / kCovered;
  static constexpr int kBytes = 4 * kWords * (kM + kN);
  using Tile = Sm80Tile<Config, kBytes>;

  struct Arguments {
    Operand a, b;
  };
  static Arguments arguments(Call const& call, int64_t const* counts) {
    return {packed_scales(call, counts)[0], packed_scales(call, counts)[1]};
  }

  uint32_t const *a, *b;

  __device__ __forceinline__ Sm120Scales(Arguments const& given, int batch, int top, int left)
      : a(given.a.template as<uint32_t>() + batch * given.a.stride[0] + top / kM * given.a.stride[1]),
        b(given.b.template as<uint32_t>() + batch * given.b.stride[0] + left / kN * given.b.stride[1]) {}

  // Starts the copies of the next k-tile's scales.
  __device__ __forceinline__ void copy(char* to) {
#pragma unroll
    for (int turn = 0; turn < blocks_for(kBytes / 16, Tile::kThreads); ++turn) {
      int const word = 4 * (turn * Tile::kThreads + threadIdx.x);
      if (word < kBytes / 4) copy_chunk(to + 4 * word, {word < kWords * kM ? a + word : b + word - kWords * kM, 16});
    }
    a += kWords * kM, b += kWords * kN;
  }

  // The first two lanes of a quad give the scales of its two rows of A, and the first those of its row of B.
  static __device__ __forceinline__ void multiply(Tile& tile, typename Tile::Fragments const& given,
                                                  char const* scales, int byte) {
    int const lane = threadIdx.x % 32, word = byte / kCovered, shift = byte % kCovered / 32 * 8;
    uint32_t const* const words = reinterpret_cast<uint32_t const*>(scales);
    uint32_t of_b[Tile::kWarpN / 8];
#pragma unroll
    for (int j = 0; j < Tile::kWarpN / 8; j += 4) {
      uint4 const four =
          *reinterpret_cast<uint4 const*>(words + kWords * kM + word * kN + Tile::left() + 8 * j + lane / 4 * 4);
      memcpy(of_b + j, &four, sizeof four);
    }
#pragma unroll
    for (int i = 0; i < Tile::kWarpM / 16; ++i) {
      int const top = Tile::top() + 16 * i;
      uint32_t const of_a = words[word * kM + (top & ~31) + top % 32 / kRun + lane % 2 + lane / 4 * 4];
#pragma unroll
      for (int j = 0; j < Tile::kWarpN / 8; ++j) {
        uint32_t const *a = given.a[i], *b = given.b[j / 2] + j % 2 * 2;
        float* s = tile.sums[i][j];
        Config::Mma::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], b[0], b[1], s[0], s[1], s[2], s[3],
                         of_a >> shift, of_b[j] >> shift);
      }
    }
  }
};

}  // namespace ucutlass
