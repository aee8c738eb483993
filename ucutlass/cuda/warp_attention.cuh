// Attention on any GPU from Ampere on. cp.async fills a ring of tiles, and each warp multiplies its 16 rows by
// mma.sync, or in true fp32 on the CUDA cores. Each key has an address of its own, so keys may lie in pages.
#pragma once

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/mma_sm80.hpp"

#include "attention.cuh"

namespace ucutlass {

template <class Config>
struct TensorCoreProducts {
  using Tiles = AttentionTiles<Config>;
  using Rows = WarpRows<Config>;
  static constexpr int kParts = Config::kParts;
  // 16 x 16 elements, for each part.
  using Square = uint32_t[kParts][4];

  // The lane reads `row` of the square at `top`. Every square's rows and every panel are swizzled alike, so both
  // are added after the swizzle. Otherwise ptxas keeps the address of each square in a register.
  template <class Load, class Tile>
  static __device__ __forceinline__ void read(Square& to, char const* tile, int top, int row, int step, int half) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      int const byte = (step * kParts + part) * 32, within = byte % Tile::kPitch;
      auto const* from = tile + Tile::at(row, within + half * 16) + Tile::unswizzled(top, byte - within);
      Load::copy(*reinterpret_cast<cute::uint128_t const*>(from), to[part][0], to[part][1], to[part][2], to[part][3]);
    }
  }

  // Adds to the eight values that a thread has of 16 columns.
  static __device__ __forceinline__ void multiply(float* s, uint32_t const* a, uint32_t const* b) {
#pragma unroll
    for (int j = 0; j < 2; ++j, s += 4, b += 2)
      Config::Mma::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], b[0], b[1], s[0], s[1], s[2], s[3]);
  }

  static __device__ __forceinline__ void multiply(float* sums, uint32_t const* high, uint32_t const* low,
                                                  Square const& right) {
    if constexpr (kParts == 2) multiply(sums, low, right[0]), multiply(sums, high, right[1]);
    multiply(sums, high, right[0]);
  }

  static __device__ __forceinline__ void score(float (&scores)[Rows::kScores], char const* q, int first,
                                               char const* k) {
    int const lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < Config::kDepth / 16; ++step) {
      Square queries, keys;
      read<cute::SM75_U32x4_LDSM_N, typename Tiles::Q>(queries, q, first, lane % 16, step, lane / 16);
#pragma unroll
      for (int j = 0; j < Config::kKeys / 16; ++j) {
        read<cute::SM75_U32x4_LDSM_N, typename Tiles::K>(keys, k, 16 * j, lane / 16 * 8 + lane % 8, step,
                                                         lane / 8 % 2);
        multiply(scores + 8 * j, queries[0], queries[kParts - 1], keys);
      }
    }
  }

  static __device__ __forceinline__ void add(float (&sums)[Rows::kSums], float const (&scores)[Rows::kScores],
                                             char const* v) {
    int const lane = threadIdx.x % 32;
    Weights<Config> weights;
    weights.set(scores);
#pragma unroll
    for (int j = 0; j < Config::kWidth / 16; ++j) {
      // Tensor cores truncate their sums, so with promotion each tile's go here first.
      float fresh[8] = {};
#pragma unroll
      for (int step = 0; step < Config::kKeys / 16; ++step) {
        Square values;
        read<cute::SM75_U16x8_LDSM_T, typename Tiles::V>(values, v, 16 * step, lane % 16, j, lane / 16);
        multiply(Config::kPromotes ? fresh : sums + 8 * j, weights.words[0][step], weights.words[kParts - 1][step],
                 values);
      }
#pragma unroll
      for (int i = 0; i < 8 * Config::kPromotes; ++i) sums[8 * j + i] += fresh[i];
    }
  }
};

template <class Config>
struct CudaCoreProducts {
  using Tiles = AttentionTiles<Config>;
  using Rows = WarpRows<Config>;

  static __device__ __forceinline__ void score(float (&scores)[Rows::kScores], char const* q, int first,
                                               char const* k) {
#pragma unroll 2
    for (int byte = 0; byte < 4 * Config::kDepth; byte += 16) {
#pragma unroll
      for (int i = 0; i < Rows::kScores; ++i) {
        int const row = first + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
        float4 const a = *reinterpret_cast<float4 const*>(q + Tiles::Q::at(row, byte));
        float4 const b = *reinterpret_cast<float4 const*>(k + Tiles::K::at(Rows::column(i), byte));
        scores[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, scores[i]))));
      }
    }
  }

  // A row's weights are spread over four lanes, which hand them round.
  static __device__ __forceinline__ void add(float (&sums)[Rows::kSums], float const (&scores)[Rows::kScores],
                                             char const* v) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int own = 0; own < Rows::kScores / 2; ++own) {
        int const key = own / 2 * 8 + 2 * owner + own % 2, at = own / 2 * 4 + own % 2;
        float const weights[] = {__shfl_sync(~0u, scores[at], owner, 4), __shfl_sync(~0u, scores[at + 2], owner, 4)};
#pragma unroll
        for (int i = 0; i < Rows::kSums; i += 2) {
          float2 const pair = *reinterpret_cast<float2 const*>(v + Tiles::V::at(key, 4 * Rows::column(i)));
          sums[i] = fmaf(weights[i / 2 % 2], pair.x, sums[i]);
          sums[i + 1] = fmaf(weights[i / 2 % 2], pair.y, sums[i + 1]);
        }
      }
    }
  }
};

// Copies tiles of keys and values. A key that no row of the block sees is not read, and becomes zeros.
template <class Config>
struct TileCopier {
  using Tiles = AttentionTiles<Config>;
  static constexpr int kThreads = 2 * Config::kRows, kAtOnce = Config::kKeys % 32 ? 16 : 32;

  AttentionParams<Config> const& p;
  AttentionBlock<Config> block;

  // Copies kAtOnce keys from `start` on to the rows from `top` on. Lane l knows where the l-th of them lies.
  template <class Tile>
  __device__ __forceinline__ void copy(char* tile, int top, Operand const& tensor, int length, int start, int page,
                                       int slot) const {
    constexpr int kChunks = Tile::kRowBytes / 16, kTurns = blocks_for(kAtOnce * kChunks, kThreads);
    int const row_bytes = Tiles::row_bytes(length);
    auto const* const head = tensor.as<typename Config::Element::Bits>() + block.head * tensor.stride[1];
#pragma unroll 4
    for (int turn = 0; turn < kTurns; ++turn) {
      uint32_t const chunk = turn * kThreads + threadIdx.x;
      int const row = chunk / kChunks, byte = chunk % kChunks * 16;
      int const own_page = Config::kPaged ? __shfl_sync(~0u, page, row) : block.batch;
      int const own_slot = Config::kPaged ? __shfl_sync(~0u, slot, row) : max(start + row, block.range.first);
      int const bytes = start + row < block.range.first ? 0 : min(max(row_bytes - byte, 0), 16);
      auto const* const from = head + own_page * tensor.stride[0] + own_slot * tensor.stride[2];
      if (row >= kAtOnce) continue;
      uint32_t const to = __cvta_generic_to_shared(tile + Tile::at(top + row, byte));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(reinterpret_cast<char const*>(from) + (bytes ? byte : 0)), "r"(bytes)
                   : "memory");
    }
  }

  __device__ __forceinline__ void fill(Tiles tiles, uint32_t tile) const {
#pragma unroll 1
    for (int top = 0; top < (int(tile) < block.tiles ? Config::kKeys : 0); top += kAtOnce) {
      int const start = block.start(tile) + top, stage = tile % Config::kStages;
      int page = 0, slot = 0;
      if constexpr (Config::kPaged) {
        uint32_t const key = max(start + int(threadIdx.x % kAtOnce), block.range.first);
        int64_t const entry = Config::Page::decode(__ldg(p.table.template as<typename Config::Page::Bits>() +
                                                         block.batch * p.table.stride[0] +
                                                         key / p.page * p.table.stride[1]));
        require_in_range(entry >= -p.pages && entry < p.pages);
        page = entry < 0 ? entry + p.pages : entry, slot = key % p.page;
      }
      copy<typename Tiles::K>(tiles.k(stage), top, p.k, p.depth, start, page, slot);
      copy<typename Tiles::V>(tiles.v(stage), top, p.v, p.width, start, page, slot);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
};

template <class Config>
__global__ void __launch_bounds__(2 * Config::kRows) warp_attention(__grid_constant__ AttentionParams<Config> const p) {
  using Products = std::conditional_t<std::is_same_v<typename Config::Element, F32>, CudaCoreProducts<Config>,
                                      TensorCoreProducts<Config>>;
  extern __shared__ __align__(128) char shared[];
  AttentionTiles<Config> const tiles{shared};
  wait_for_earlier_grids();
  AttentionBlock<Config> const block(p);
  TileCopier<Config> const copier{p, block};
#pragma unroll 1
  for (int tile = 0; tile < Config::kStages - 1; ++tile) copier.fill(tiles, tile);
  WarpRows<Config> rows(p, block, threadIdx.x / 32 * 16);
  if (block.tiles > 0) rows.load_queries(tiles.q());
  float sums[Config::kWidth / 2];
  clear(sums);

#pragma unroll 1
  for (int tile = 0; tile < block.tiles; ++tile) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Config::kStages - 2) : "memory");
    // After this, every warp sees the new tile, and none still reads the last, whose stage is filled next.
    __syncthreads();
    copier.fill(tiles, tile + Config::kStages - 1);
    int const stage = uint32_t(tile) % Config::kStages;
    float scores[Config::kKeys / 2];
    clear(scores);
    Products::score(scores, tiles.q(), rows.first, tiles.k(stage));
    rows.weigh(scores, block.start(tile));
    rows.rescale(sums);
    Products::add(sums, scores, tiles.v(stage));
  }
  rows.store(sums);
}

template <class Config>
struct WarpAttention : AttentionLauncher<Config> {
  static constexpr int kSharedBytes = AttentionTiles<Config>::kBytes;
  static_assert(kSharedBytes <= Config::kSharedBytes, "the legality rules undercount shared memory");

  static int launch(Call const& call) {
    auto* const kernel = warp_attention<Config>;
    if (int const status = allow_shared_memory<WarpAttention>(reinterpret_cast<void const*>(kernel), kSharedBytes))
      return status;
    auto const p = AttentionParams<Config>::of(call);
    return WarpAttention::run(kernel, p, p, 2 * Config::kRows, kSharedBytes, call.stream);
  }
};

}  // namespace ucutlass
