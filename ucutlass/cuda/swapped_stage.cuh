// One k-tile of the swapped GEMM in shared memory: how cp.async fills it, and how a warp reads its weights.
#pragma once

#include "cute/arch/copy_sm75.hpp"

#include "call.cuh"
#include "dequantize.cuh"
#include "gather.cuh"

namespace ucutlass {

// A is [batch, M, K] and B is [batch, N, K]. A's scales are [batch, M, groups], and B's tables
// [batch, groups, N].
struct SwappedOperands {
  Operand a, b, a_scales, tables[3];
  int m, n, k;
};

// A block's matrix, and its first row and column.
struct TilePlace {
  int batch, top, left;
};

// Those of 16 bytes that lie before the end of a row. The others read as zeros.
__device__ __forceinline__ void copy_chunk(char* to, char const* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(to))),
               "l"(from), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], char const* from) {
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t const*>(from), to[0], to[1], to[2], to[3]);
}

// mma.sync would truncate.
__device__ __forceinline__ void round_to_tf32(uint32_t (&words)[4]) {
#pragma unroll
  for (uint32_t& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

// A thread's share of the rows of one operand. Rows past the end are not loaded, and their sums are dropped.
template <int Rows, int RowBytes, int Threads, bool Gathers = false>
struct RowCopies {
  static constexpr int kChunks = RowBytes / 16, kRowsAtOnce = Threads / kChunks;
  char const* first;
  int64_t pitch, length;
  int rows;
  // Where gathered rows start, in bytes. The lanes that copy a row share this out by turns, to save registers.
  int64_t starts[blocks_for(Rows, Threads)] = {};

  __device__ __forceinline__ RowCopies(Operand const& tensor, int size, int batch, int start, int end,
                                       int64_t length)
      : pitch(tensor.stride[1] * size), length(length), rows(min(Rows, end - start)) {
    first = tensor.as<char>();
    if constexpr (!Gathers) first += batch * tensor.stride[0] * size + (start + threadIdx.x / kChunks) * pitch;
  }

  // `picked` gives the tensor's row for each of the tile's.
  template <class Picked>
  __device__ __forceinline__ void pick(Picked picked) {
    static_assert(32 % kChunks == 0);
#pragma unroll
    for (int slot = 0; slot < blocks_for(Rows, Threads); ++slot) {
      int const row = (slot * kChunks + threadIdx.x % kChunks) * kRowsAtOnce + threadIdx.x / kChunks;
      if (row < rows) starts[slot] = picked(row) * pitch;
    }
  }

  template <class Place>
  __device__ __forceinline__ void copy(int tile, Place place) const {
    int const byte = threadIdx.x % kChunks * 16;
    int64_t const at = int64_t(tile) * RowBytes + byte;
    int const bytes = max(min(length - at, int64_t(16)), int64_t(0));
    char const* from = first + (bytes ? at : 0);
#pragma unroll
    for (int turn = 0; turn < blocks_for(Rows, kRowsAtOnce); ++turn, from += Gathers ? 0 : kRowsAtOnce * pitch) {
      int const row = turn * kRowsAtOnce + threadIdx.x / kChunks;
      int64_t start = 0;
      if constexpr (Gathers) start = __shfl_sync(~0u, starts[turn / kChunks], turn % kChunks, kChunks);
      if (row < rows) copy_chunk(place(row, byte), from + start, bytes);
    }
  }
};

// A stage holds A, B, B's tables for each of its runs of kGranule elements of K, and A's scales.
template <class Config>
struct SwappedStage {
  using Codes = typename Config::Codes;
  using Tables = typename Config::Tables;
  using Entry = typename Tables::Bits;
  static constexpr bool kExpands = !std::is_void_v<Codes>;
  static constexpr int kM = Config::kM, kN = Config::kN, kK = Config::kK, kThreads = Config::kThreads;
  static constexpr int kParts = Config::kSplit ? 2 : 1, kSize = sizeof(typename Config::Element::Bits);
  static constexpr int kBytesA = kK * kParts * kSize, kBytesB = kK * Config::kWeightBits / 8;
  // The padding spreads eight rows over all banks.
  static constexpr int kPitchB = kBytesB + 16;
  static constexpr int kGranule = Config::kGranule, kTableRows = kK / kGranule * Tables::kTables;
  static constexpr int kStartB = kM * kBytesA, kStartTables = kStartB + kN * kPitchB,
                       kStartScales = kStartTables + kTableRows * kN * sizeof(Entry);
  static constexpr int kBytes = blocks_for(kStartScales + Config::kScalesA * kM * 4, 1024) * 1024;

  // A lies in panels of 128 bytes of K, with the swizzle that wgmma knows by that width.
  static __device__ __forceinline__ int offset_of_a(int row, int byte) {
    return (byte / 128 * kM + row) * 128 + (byte % 128 ^ row % 8 * 16);
  }

  // The elements of K in a row as it is stored. A split row ends with a whole block.
  static __host__ __device__ int64_t stored_k(int k) {
    return Config::kSplit ? blocks_for(k, kSplitBlock) * kSplitBlock : k;
  }

  SwappedOperands const& given;
  TilePlace place;
  RowCopies<kM, kBytesA, kThreads, RowsOf<Config>::kGathers> a;
  RowCopies<kN, kBytesB, kThreads> b;

  __device__ __forceinline__ SwappedStage(SwappedOperands const& given, TilePlace place)
      : given(given),
        place(place),
        a(given.a, kSize, place.batch, place.top, given.m, stored_k(given.k) * kParts * kSize),
        b(given.b, kExpands ? 1 : kSize, place.batch, place.left, given.n,
          (kExpands ? given.k : stored_k(given.k)) * Config::kWeightBits / 8) {}

  __device__ __forceinline__ int group_at(int k) const {
    if constexpr (Config::kGroup == 0) return 0;
    else return unsigned(min(k, given.k - 1)) / Config::kGroup;
  }

  __device__ __forceinline__ void fill(char* stage, int tile) const {
    b.copy(tile, [&](int row, int byte) { return stage + kStartB + row * kPitchB + byte; });
    a.copy(tile, [&](int row, int byte) { return stage + offset_of_a(row, byte); });
    constexpr int kEach = 16 / sizeof(Entry), kAcross = kN / kEach, kChunks = kK / kGranule * kAcross;
#pragma unroll
    for (int turn = 0; turn < blocks_for(kChunks, kThreads); ++turn) {
      int const chunk = turn * kThreads + threadIdx.x, granule = chunk / kAcross;
      int const column = place.left + chunk % kAcross * kEach, group = group_at(tile * kK + granule * kGranule);
      if (chunk >= kChunks || column >= given.n) break;
#pragma unroll
      for (int t = 0; t < Tables::kTables; ++t) {
        Operand const& table = given.tables[t];
        Entry const* from = table.as<Entry>() + place.batch * table.stride[0] + group * table.stride[1] + column;
        copy_chunk(stage + kStartTables + ((granule * Tables::kTables + t) * kAcross + chunk % kAcross) * 16,
                   reinterpret_cast<char const*>(from), min(given.n - column, kEach) * sizeof(Entry));
      }
    }
    if constexpr (Config::kScalesA) {
      static_assert(kM <= kThreads && kGranule == kK);
      if (threadIdx.x >= a.rows) return;
      int64_t const* stride = given.a_scales.stride;
      float const* from = given.a_scales.template as<float>() + place.batch * stride[0] +
                          (place.top + threadIdx.x) * stride[1] + group_at(tile * kK) * stride[2];
      uint32_t const to = __cvta_generic_to_shared(stage + kStartScales + 4 * threadIdx.x);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
    }
  }

  static __device__ __forceinline__ Tables tables_at(char const* stage, int row, int k) {
    return {reinterpret_cast<Entry const*>(stage + kStartTables) + k / kGranule * Tables::kTables * kN + row, kN};
  }

  // A run is 64 bytes of A's K: two MMA instructions, or the high and the low part of one. This gives the
  // warp's 16 rows of B from `top` on as their first operands. Word 2 * i + h of one holds the lane's two
  // neighbours in the i-th 16 bytes of K, for the row 8 * h + lane / 4.
  static __device__ __forceinline__ void read_weights(uint32_t (&words)[2][4], char const* stage, int top,
                                                      int run) {
    int const lane = threadIdx.x % 32;
    if constexpr (!kExpands) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        load_matrices(words[step],
                      stage + kStartB + (top + lane % 16) * kPitchB + run * 64 + step * 32 + lane / 16 * 16);
        if constexpr (kSize == 4) round_to_tf32(words[step]);
      }
    } else {
      using Half = typename Config::Element;
      // Each piece is 8 elements of K.
      constexpr int kPieces = 4 / kParts;
      struct alignas(4 * kPieces) Nibbles {
        uint32_t words[kPieces];
      };
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        int const row = top + 8 * h + lane / 4;
        char const* from = stage + kStartB + row * kPitchB + run * kPieces * Codes::kBits;
        Nibbles nibbles;
        if constexpr (Codes::kBits == 4) nibbles = *reinterpret_cast<Nibbles const*>(from);
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          uint32_t codes;
          if constexpr (Codes::kBits == 4) codes = pick_bytes(nibbles.words[i], 0x4440 + lane % 4);
          else codes = reinterpret_cast<uint16_t const*>(from)[4 * i + lane % 4];
          uint32_t const values = Codes::template pair<Half>(codes);
          Tables const tables = tables_at(stage, row, (run * kPieces + i) * 8);
          if constexpr (Config::kSplit) tables.split_pair(values, words[0][2 * i + h], words[1][2 * i + h]);
          else words[i / 2][i % 2 * 2 + h] = tables.template of_pair<Half>(values);
        }
      }
    }
  }
};

}  // namespace ucutlass
