// The pipeline of a persistent block on a B200. One thread loads k-tiles into a ring of stages, another
// multiplies them into one of two sets of sums, and each of the other warps takes a strip of the other set.
//
// A run is the k-tiles that go into one set: all those of a tile, or those between two promotions. The warps
// add a tile's runs in their registers, so promotion never stops the tensor cores.
#pragma once

#include "cutlass/arch/reg_reconfig.h"

#include "cluster.cuh"
#include "launch.cuh"
#include "sm100_operand.cuh"
#include "sm100_tensor_cores.cuh"
#include "strips.cuh"

namespace ucutlass {

// The bytes of block scales that a stage ends in. sm100_scales.cuh has the case in which there are any.
template <class Config, class = void>
struct Sm100Scales {
  static constexpr int kBytes = 0;
};

// Leaves the sums of every run as they are.
struct Unscaled {
  template <class Tile>
  __device__ __forceinline__ auto operator()(Tile const&, int) const {
    return [](int, auto sum) { return sum; };
  }
};

// A place in a ring of barriers, and the parity of the times that it has gone round.
template <int Count>
struct Turn {
  uint32_t index = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Count) index = 0, parity ^= 1;
  }
};

// Each thread has its own, and calls only the functions of its role. A k-tile has TileBytes of K.
template <class Config, int TileBytes = kTileBytes>
struct Sm100Mainloop {
  static constexpr int kBlocks = Config::kBlocks, kM = Config::kM, kN = Config::kN, kStages = Config::kStages;
  static constexpr int kStrips = kM / kStripRows, kLoadingWarp = 8, kMultiplyingWarp = 9, kThreads = 384;
  static constexpr int kScaleBytes = Sm100Scales<Config>::kBytes;
  static constexpr int kSetColumns = kN > 128 || kScaleBytes ? 256 : kN > 64 ? 128 : kN;
  using A = OperandTile<Config, kM, Config::kKMajorA, TileBytes>;
  using B = OperandTile<Config, kN / kBlocks, Config::kKMajorB, TileBytes>;
  using Cores = TensorCores<Config>;
  using Sum = std::conditional_t<Config::kKind == MmaKind::kI8, int, float>;

  // Of a pair's `loaded` and `taken`, only the first block's are used.
  struct Shared {
    char stages[kStages][A::kBytes + B::kBytes + blocks_for(kScaleBytes, 1024) * 1024];
    cutlass::arch::ClusterTransactionBarrier loaded[kStages];
    cutlass::arch::ClusterBarrier multiplied[kStages], summed[2], taken[2];
    uint32_t sums;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the legality rules undercount shared memory");

  Shared& shared;
  int const rank = blockIdx.x % kBlocks;
  Turn<kStages> stage;
  Turn<2> set;

  // The shuffle tells the compiler that it is uniform, so descriptors stay in uniform registers. It is never
  // kept across a change in the count of registers, where ptxas would spill it.
  static __device__ __forceinline__ int uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

  static __device__ __forceinline__ void meet() {
    fence_before_barrier();
    __syncwarp();
    sync_cluster<kBlocks>();
    fence_after_barrier();
  }

  static __device__ __forceinline__ int end_of_run(int first, int end) {
    return Config::kPromoteTiles ? min(end, first + Config::kPromoteTiles) : end;
  }

  // The first of the rows that a warp takes. It reaches only its own quarter of the lanes, and a tile of 64
  // rows fills the first half of each quarter.
  static __device__ __forceinline__ int first_lane() { return (threadIdx.x & 96) + threadIdx.x / 128 * kStripRows; }
  __device__ __forceinline__ int strip_top() const { return rank * kM + first_lane() / (128 / kM); }

  // `load(a, b, barrier, k_tile)` starts the copies of one k-tile.
  template <class Load>
  __device__ __forceinline__ void fill(int first, int end, Load load) {
#pragma unroll 1
    for (int k_tile = first; k_tile < end; ++k_tile, stage.advance()) {
      shared.multiplied[stage.index].wait(stage.parity ^ 1);
      if (rank == 0) shared.loaded[stage.index].arrive_and_expect_tx(kBlocks * (A::kBytes + B::kBytes + kScaleBytes));
      char* const to = shared.stages[stage.index];
      load(to, to + A::kBytes, reinterpret_cast<uint64_t*>(&shared.loaded[stage.index]), k_tile);
    }
  }

  // With kSplit, the steps along K alternate between high and low parts (see elements.cuh).
  __device__ __forceinline__ void multiply_stage(uint32_t sums, bool adds) const {
    char const* const from = shared.stages[stage.index];
    uint64_t const a = A::descriptor(from), b = B::descriptor(from + A::kBytes);
    if constexpr (kScaleBytes != 0)
      return Sm100Scales<Config>::multiply(shared.sums, sums, a, b, from + A::kBytes + B::kBytes, adds);
#pragma unroll
    for (int step = 0; step < TileBytes / kStepBytes; step += Config::kSplit ? 2 : 1) {
      Cores::multiply(sums, a + step * A::kStep, b + step * B::kStep, adds || step);
      if constexpr (Config::kSplit) {
        Cores::multiply(sums, a + step * A::kStep, b + (step + 1) * B::kStep, true);
        Cores::multiply(sums, a + (step + 1) * A::kStep, b + step * B::kStep, true);
      }
    }
  }

  // The whole warp runs these loops. With "cutlass" in a kernel's name, ptxas 13.0 crashes on a loop of
  // tcgen05.mma that does not elect its thread inside.
  __device__ __forceinline__ void multiply(int first, int end) {
#pragma unroll 1
    for (; first < end; first = end_of_run(first, end), set.advance()) {
      uint32_t const sums = shared.sums + set.index * kSetColumns;
      shared.taken[set.index].wait(set.parity ^ 1);
#pragma unroll 1
      for (int k_tile = first; k_tile < end_of_run(first, end); ++k_tile, stage.advance()) {
        shared.loaded[stage.index].wait(stage.parity);
        fence_after_barrier();
        if (cute::elect_one_sync()) {
          multiply_stage(sums, k_tile > first);
          Cores::commit(&shared.multiplied[stage.index]);
        }
      }
      if (cute::elect_one_sync()) Cores::commit(&shared.summed[set.index]);
    }
  }

  // A later run of a tile is read in pieces, since the registers do not hold a wide strip twice.
  template <bool Adds, class Scale>
  __device__ __forceinline__ void take_run(Sum (&totals)[kN / 2], Scale const& scale) {
    constexpr int kPiece = Adds ? std::gcd(32, kN / 2) : kN / 2;
    uint32_t const sums = shared.sums + (first_lane() << 16) + set.index * kSetColumns;
    shared.summed[set.index].wait(set.parity);
    __syncwarp();
    fence_after_barrier();
#pragma unroll
    for (int at = 0; at < kN / 2; at += kPiece) {
      uint32_t words[kPiece];
      read_sums(words, sums + 2 * at);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        Sum const sum = scale(at + i, reinterpret_cast<Sum const&>(words[i]));
        totals[at + i] = Adds ? totals[at + i] + sum : sum;
      }
    }
    fence_before_barrier();
    __syncwarp();
    if (threadIdx.x % 32 == 0) kBlocks == 1 ? shared.taken[set.index].arrive() : shared.taken[set.index].arrive(0u);
    set.advance();
  }

  // The warp's strip of a tile. Both sets are free again before its epilogue starts.
  template <class Scales>
  __device__ __forceinline__ void take(Sum (&totals)[kN / 2], int first, int end, Scales scales) {
    take_run<false>(totals, scales(first));
    if constexpr (Config::kPromoteTiles != 0) {
#pragma unroll 1
      while ((first += Config::kPromoteTiles) < end) take_run<true>(totals, scales(first));
    }
  }

  // `for_tiles(visit)` visits the block's tiles, each with a range of k-tiles from `first` to `end` that is not
  // empty. `load(tile, a, b, barrier, k_tile)` starts its copies, and `finish(tile, totals)` gets a strip.
  // `scales(tile, k_tile)` gives the function that scales the sums of the run which starts there.
  template <class ForTiles, class Load, class Finish, class Scales = Unscaled>
  __device__ __forceinline__ void run(ForTiles for_tiles, Load load, Finish finish, Scales scales = {}) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kStages; ++i) shared.loaded[i].init(1), shared.multiplied[i].init(1);
      for (int i = 0; i < 2; ++i) shared.summed[i].init(1), shared.taken[i].init(kBlocks * kStrips);
      cutlass::arch::fence_barrier_init();
    }
    // A pair allocates together, so both of its blocks must have started.
    if constexpr (kBlocks == 2) meet();
    if (uniform_warp() == kMultiplyingWarp) Cores::allocate(&shared.sums, 2 * kSetColumns);
    meet();
    wait_for_earlier_grids();

    if (uniform_warp() < kLoadingWarp) {
      cutlass::arch::warpgroup_reg_alloc<232>();
      if (uniform_warp() < kStrips) {
        for_tiles([&](auto const& tile) {
          Sum totals[kN / 2];
          take(totals, tile.first, tile.end, [&](int k_tile) { return scales(tile, k_tile); });
          finish(tile, totals);
        });
      }
    } else {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      int const warp = uniform_warp();
      if (warp == kLoadingWarp && cute::elect_one_sync()) {
        for_tiles([&](auto const& tile) { fill(tile.first, tile.end, [&](auto... rest) { load(tile, rest...); }); });
        // No commit may arrive in a block that has ended.
        for (int i = 0; i < kStages; ++i, stage.advance()) shared.multiplied[stage.index].wait(stage.parity ^ 1);
      } else if (warp == kMultiplyingWarp && rank == 0) {
        for_tiles([&](auto const& tile) { multiply(tile.first, tile.end); });
      }
    }
    meet();
    if (uniform_warp() == kMultiplyingWarp) Cores::free(shared.sums, 2 * kSetColumns);
  }
};

}  // namespace ucutlass
