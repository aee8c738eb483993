// Attention on Hopper. One thread streams tiles of keys and values by TMA, and each of one or two warpgroups
// takes 64 rows. A warpgroup computes the softmax of one tile while the tensor cores multiply the tile before
// by its values, and two warpgroups start their products in turns.
#pragma once

#include <utility>

#include "cute/arch/mma_sm90_gmma.hpp"
#include "cutlass/arch/reg_reconfig.h"

#include "tma_attention.cuh"

namespace ucutlass {

template <class Mma, size_t... I, class... Operands>
__device__ __forceinline__ void multiply_into(float* sums, std::index_sequence<I...>, bool adds,
                                              Operands... operands) {
  Mma::fma(operands..., sums[I]..., adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
}

// Keeps the compiler from moving a use of these registers across the start or the end of a wgmma.
template <class Word, int Count>
__device__ __forceinline__ void pin(Word (&words)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (std::is_array_v<Word>) pin(words[i]);
    else cute::warpgroup_fence_operand(words[i]);
  }
}

// The products of one warpgroup, the `group`-th of its block.
template <class Config>
struct Sm90Consumer {
  using Rows = WarpRows<Config>;
  using Tiles = AttentionTiles<Config>;
  using Ring = TileRing<Config::kStages>;
  static constexpr int kParts = Config::kParts, kProducts = 2 * kParts - 1, kGroups = Config::kRows / 64;
  // Named barriers: one for the turn of each warpgroup, and one for its queries.
  static constexpr int kTurn = 1, kQueries = 3;

  Tiles tiles;
  int group;

  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (kGroups == 2) asm volatile("bar.sync %0, 256;" ::"r"(kTurn + group) : "memory");
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kGroups == 2) asm volatile("bar.arrive %0, 256;" ::"r"(kTurn + 1 - group) : "memory");
  }

  __device__ __forceinline__ void start_scores(float (&scores)[Rows::kScores], uint32_t tile) const {
    using Q = typename Tiles::Q;
    using K = typename Tiles::K;
    uint64_t const q = matrix_descriptor<Q>(tiles.q() + Q::unswizzled(64 * group, 0));
    uint64_t const k = matrix_descriptor<K>(tiles.k(tile % Config::kStages));
    pin(scores);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Config::kDepth / 16 * kProducts; ++i) {
      int const byte = i / kProducts * 32 * kParts;
      multiply_into<typename Config::ScoreMma>(scores, std::make_index_sequence<Rows::kScores>{}, i > 0,
                                               q + Q::unswizzled(0, byte + 32 * left_part<kParts>(i % kProducts)) / 16,
                                               k + K::unswizzled(0, byte + 32 * right_part(i % kProducts)) / 16);
    }
    cute::warpgroup_commit_batch();
  }

  // In bf16x3 the panels of values hold high and low halves in turns.
  __device__ __forceinline__ void start_sums(float (&sums)[Rows::kSums], Weights<Config>& weights,
                                             uint32_t tile) const {
    using V = typename Tiles::V;
    uint64_t const v = matrix_descriptor<V>(tiles.v(tile % Config::kStages), kParts * V::kPanelBytes);
    pin(sums), pin(weights.words);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Config::kKeys / 16 * kProducts; ++i) {
      uint32_t const* const a = weights.words[left_part<kParts>(i % kProducts)][i / kProducts];
      multiply_into<typename Config::ValueMma>(
          sums, std::make_index_sequence<Rows::kSums>{}, i > 0 || !Config::kPromotes, a[0], a[1], a[2], a[3],
          v + V::unswizzled(i / kProducts * 16, 32 * right_part(i % kProducts)) / 16);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void run(Rows& rows, float (&sums)[Rows::kSums], Ring& keys, Ring& values) const {
    // Tensor cores truncate their sums, so with promotion each tile's go into `fresh` first.
    float scores[Rows::kScores], fresh[Rows::kSums];
    auto& accumulators = Config::kPromotes ? fresh : sums;
    Weights<Config> weights;
    auto const finish_sums = [&] {
      cute::warpgroup_wait<0>();
      pin(accumulators);
#pragma unroll
      for (int i = 0; i < Rows::kSums * Config::kPromotes; ++i) sums[i] += fresh[i];
    };

    rows.load_queries(tiles.q());
    cutlass::arch::fence_view_async_shared();
    asm volatile("bar.sync %0, 128;" ::"r"(kQueries + group) : "memory");
    if (group == 1) pass_turn();

    keys.wait(0);
    wait_for_turn();
    start_scores(scores, 0);
    pass_turn();
    cute::warpgroup_wait<0>();
    pin(scores);
    keys.release(0);
    rows.weigh(scores, rows.block.start(0));
    weights.set(scores);
#pragma unroll 1
    for (int tile = 1; tile < rows.block.tiles; ++tile) {
      keys.wait(tile), values.wait(tile - 1);
      wait_for_turn();
      start_scores(scores, tile);
      start_sums(accumulators, weights, tile - 1);
      pass_turn();
      cute::warpgroup_wait<1>();
      pin(scores);
      keys.release(tile);
      rows.weigh(scores, rows.block.start(tile));
      finish_sums();
      values.release(tile - 1);
      rows.rescale(sums);
      weights.set(scores);
    }
    values.wait(rows.block.tiles - 1);
    start_sums(accumulators, weights, rows.block.tiles - 1);
    finish_sums();
    // This takes the other group's last turn, so that no barrier is left half full.
    if (group == 0) wait_for_turn();
  }
};

template <class Config>
__global__ void __launch_bounds__(2 * Config::kRows + 128, 1)
    sm90_attention(__grid_constant__ TmaAttentionParams<Config> const given) {
  using Tiles = AttentionTiles<Config>;
  extern __shared__ __align__(1024) char shared[];
  Tiles const tiles{shared};
  auto* const rings = reinterpret_cast<TileRing<Config::kStages>*>(shared + Tiles::kBytes);
  AttentionParams<Config> const& p = given.p;
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&given.k), cute::prefetch_tma_descriptor(&given.v);
    rings[0].init(Config::kRows / 16), rings[1].init(Config::kRows / 16);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_earlier_grids();
  AttentionBlock<Config> const block(p);
  // The shuffle tells the compiler that the whole warp has one value.
  int const warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (warp < 4) {
    if constexpr (Config::kRows == 128) cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x == 0) stream_tiles(given, block, tiles, rings[0], rings[1]);
  } else {
    if constexpr (Config::kRows == 128) cutlass::arch::warpgroup_reg_alloc<240>();
    WarpRows<Config> rows(p, block, 16 * (warp - 4));
    float sums[Config::kWidth / 2];
    clear(sums);
    if (block.tiles > 0) Sm90Consumer<Config>{tiles, warp / 4 - 1}.run(rows, sums, rings[0], rings[1]);
    rows.store(sums);
  }
}

template <class Config>
struct Sm90Attention : TmaAttentionLauncher<Config> {
  static int launch(Call const& call) {
    constexpr int kBarrierBytes = 2 * sizeof(TileRing<Config::kStages>);
    return Sm90Attention::template start<kBarrierBytes>(sm90_attention<Config>, 2 * Config::kRows + 128, call);
  }
};

}  // namespace ucutlass
