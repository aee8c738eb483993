// A GEMM on a B200, on TMA and tcgen05.mma. Its epilogue is a function of strips. K may be cut into parts, which
// a second kernel adds in their order.
#pragma once

#include <algorithm>

#include "cutlass/fast_math.h"

#include "elements.cuh"
#include "sm100_mainloop.cuh"
#include "sm100_sum_scales.cuh"
#include "sums.cuh"

namespace ucutlass {

enum class Triangle { kFull, kUpper, kLower };

template <class Config>
struct Sm100Params {
  using Mainloop = Sm100Mainloop<Config>;
  // A tile is the work of one block, or of a pair.
  static constexpr int kRows = Config::kBlocks * Config::kM, kColumns = Config::kN, kBand = 2048 / kRows;
  static constexpr int kDepth = Mainloop::A::kDepth / (Config::kSplit ? 2 : 1);

  typename Mainloop::A a;
  typename Mainloop::B b;
  Sm100Scales<Config> scales;
  SumScalesOf<Config> sum_scales;
  StripArguments<typename Config::Fused> fused;
  int const* ends;
  int m, n, batches, tiles_m, k_tiles, parts, count;
  // The tiles of a matrix, and those of a band. A plain division would keep its reciprocal in a register.
  cutlass::FastDivmod by_parts, by_matrix, by_band;
  // For each part of each tile, and each 16 x 8 block of it: four sums of each lane.
  typename Mainloop::Sum* partials;

  // `index` counts the parts of all tiles.
  struct Tile {
    Place place;
    int index, first, end;
  };

  __device__ __forceinline__ int start_of(int group) const {
    return group == 0 ? 0 : group == batches ? m : min(max(ends[group - 1], 0), m);
  }

  // A group's tiles start at its first row. Each group adds one row of tiles at most, so this numbering needs no
  // sum over the groups, and the host knows its bound. A number that no group needs gets no rows.
  __device__ __forceinline__ void find_group(Place& place) const {
    int const number = place.row / kRows;
    auto const first_of = [&](int group) { return start_of(group) / kRows + group; };
    for (int beyond = batches; beyond - place.batch > 1;) {
      int const middle = (place.batch + beyond) / 2;
      if (first_of(middle) <= number) place.batch = middle;
      else beyond = middle;
    }
    place.row = start_of(place.batch) + (number - first_of(place.batch)) * kRows;
    place.bottom = start_of(place.batch + 1);
  }

  // Leaves out the k-tiles in the zero half of a triangular operand or result, but never the last one.
  __device__ __forceinline__ void skip_zeros(Tile& tile) const {
    int const top = tile.place.row, left = tile.place.column, bottom = top + kRows, right = left + kColumns;
    if (Config::kTriangleA == Triangle::kUpper) tile.first = top / kDepth;
    if (Config::kTriangleB == Triangle::kLower) tile.first = max(tile.first, left / kDepth);
    if (Config::kTriangleA == Triangle::kLower) tile.end = min(tile.end, (bottom - 1) / kDepth + 1);
    if (Config::kTriangleB == Triangle::kUpper) tile.end = min(tile.end, (right - 1) / kDepth + 1);
    if (Config::kTriangleD == Triangle::kUpper && right <= top) tile.first = tile.end;
    if (Config::kTriangleD == Triangle::kLower && bottom <= left) tile.first = tile.end;
    tile.first = min(tile.first, tile.end - 1);
  }

  // Tiles run down bands of rows, so that those that run together share operands in L2.
  __device__ __forceinline__ Tile tile_at(int index) const {
    int number = index, part = 0, batch, at, band, within;
    if constexpr (Config::kHasPartials) by_parts(number, part, index);
    by_matrix(batch, at, number);
    by_band(band, within, at);
    unsigned const height = min(kBand, tiles_m - band * kBand);
    int const top = (band * kBand + within % height) * kRows, left = within / height * kColumns;
    Tile tile{{batch, top, left, 0, m, n}, index, 0, k_tiles};
    if constexpr (Config::kGrouped) find_group(tile.place);
    if constexpr (Config::kHasPartials) {
      int each, longer;
      by_parts(each, longer, k_tiles);
      tile.first = part * each + min(part, longer), tile.end = tile.first + each + (part < longer);
    } else {
      skip_zeros(tile);
    }
    return tile;
  }

  __device__ __forceinline__ auto* partial(int index, int row, int column) const {
    return partials + (int64_t(index) * kRows + row) * kColumns + column * kStripRows + threadIdx.x % 32 * 4;
  }

  template <class Sum, int Count>
  __device__ __forceinline__ void finish(Sum const (&sums)[Count], Place place) const {
    float values[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = as_float<Config::kKeepsIntegers>(sums[i]);
    finish_strip(fused, values, place);
  }
};

template <class Config>
__global__ void __launch_bounds__(Sm100Mainloop<Config>::kThreads, 1)
    sm100_gemm(__grid_constant__ Sm100Params<Config> const p) {
  using Mainloop = Sm100Mainloop<Config>;
  using Tile = typename Sm100Params<Config>::Tile;
  extern __shared__ __align__(1024) char shared[];
  Mainloop mainloop{*reinterpret_cast<typename Mainloop::Shared*>(shared)};
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&p.a.map), cute::prefetch_tma_descriptor(&p.b.map);

  auto const for_tiles = [&](auto visit) {
#pragma unroll 1
    for (unsigned index = blockIdx.x / Config::kBlocks; index < p.count; index += gridDim.x / Config::kBlocks) {
      Tile const tile = p.tile_at(index);
      if (!Config::kGrouped || tile.place.row < tile.place.bottom) visit(tile);
    }
  };
  auto const load = [&](Tile const& tile, char* a, char* b, uint64_t* barrier, int k_tile) {
    Place const& place = tile.place;
    p.a.load(a, barrier, place.batch, place.row + mainloop.rank * Config::kM, k_tile);
    p.b.load(b, barrier, place.batch, place.column + mainloop.rank * Config::kN / Config::kBlocks, k_tile);
    if constexpr (Mainloop::kScaleBytes != 0) p.scales.load(b + Mainloop::B::kBytes, barrier, place, mainloop.rank, k_tile);
  };
  auto const strip_of = [&](Tile const& tile) {
    Place place = tile.place;
    place.row += mainloop.strip_top();
    return place;
  };
  auto const factors = [&](Tile const& tile, int k_tile) {
    return p.sum_scales.template of<Config::kN>(strip_of(tile), k_tile);
  };
  auto const finish = [&](Tile const& tile, auto const& sums) {
    Place const place = strip_of(tile);
    if constexpr (!Config::kHasPartials) {
      p.finish(sums, place);
    } else if (place.row < place.bottom) {
#pragma unroll
      for (int i = 0; i < Config::kN / 2; i += 4) {
        uint32_t words[4];
        memcpy(words, sums + i, sizeof words);
        store_bytes<16>(p.partial(tile.index, mainloop.strip_top(), 2 * i), words);
      }
    }
  };
  mainloop.run(for_tiles, load, finish, factors);
}

// A block is one warp, and finishes one strip of kStrip columns.
template <class Config>
__global__ void __launch_bounds__(32) sm100_add_parts(__grid_constant__ Sm100Params<Config> const p) {
  constexpr int kAcross = Config::kN / Config::kStrip, kInTile = Sm100Params<Config>::kRows / kStripRows * kAcross;
  constexpr int kCount = Config::kStrip / 2, kPartsAtOnce = 128 / kCount;
  int const index = blockIdx.x / kInTile * p.parts, strip = blockIdx.x % kInTile;
  int const row = strip / kAcross * kStripRows, column = strip % kAcross * Config::kStrip;
  wait_for_earlier_grids();
  Place place = p.tile_at(index).place;
  place.row += row, place.column += column;
  if (place.row >= place.bottom || place.column >= place.columns) return;
  typename Sm100Mainloop<Config>::Sum sums[kCount] = {}, four[4];
#pragma unroll kPartsAtOnce
  for (int part = 0; part < p.parts; ++part) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      uint32_t words[4];
      load_bytes<16, true>(words, p.partial(index + part, row, column + 2 * i));
      memcpy(four, words, sizeof four);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += four[j];
    }
  }
  p.finish(sums, place);
}

// tensors: the stores, A, B, any scales of the sums and the epilogue's loads, each as [batch, lines, elements], then the groups' ends.
// sizes: M, N, K as stored, the batch or the groups, the parts of K, and the numbers of stores and loads.
template <class Config>
struct Sm100Gemm {
  using Params = Sm100Params<Config>;
  using Mainloop = Sm100Mainloop<Config>;

  static int64_t tiles_m(Call const& call) {
    return blocks_for(call.sizes[0], Params::kRows) + (Config::kGrouped ? call.sizes[3] - 1 : 0);
  }
  static int64_t tiles(Call const& call) {
    return (Config::kGrouped ? 1 : call.sizes[3]) * tiles_m(call) * blocks_for(call.sizes[1], Config::kN);
  }
  static int64_t k_tiles(Call const& call) { return blocks_for(call.sizes[2], Mainloop::A::kDepth); }
  // No part is empty, and more parts than SMs would gain nothing.
  static int64_t parts(Call const& call) { return std::min({call.sizes[4], k_tiles(call), call.sms}); }

  static int64_t workspace(Call const& call) {
    return Config::kHasPartials * tiles(call) * parts(call) * Params::kRows * Config::kN * 4;
  }

  static int launch(Call const& call) {
    auto* const kernel = sm100_gemm<Config>;
    // This comes first, because it gives a new thread the context that encoding a tensor map needs.
    int status = allow_shared_memory<Sm100Gemm>(reinterpret_cast<void const*>(kernel), Config::kSharedBytes);
    if (status) return status;
    int64_t const* sizes = call.sizes;
    int64_t const count = tiles(call) * parts(call);
    int64_t const strips = Config::kHasPartials * tiles(call) * Params::kRows / kStripRows * (Config::kN / Config::kStrip);
    if (std::max({count, strips, tiles_m(call) * Params::kRows}) > INT32_MAX) return cudaErrorInvalidConfiguration;

    Params p{};
    Operand const* operands = call.tensors + sizes[5];
    if (!p.a.encode(operands[0], sizes[3], sizes[0], sizes[2]) || !p.b.encode(operands[1], sizes[3], sizes[1], sizes[2]))
      return cudaErrorInvalidValue;
    if constexpr (Mainloop::kScaleBytes != 0) {
      if (!p.scales.encode(call)) return cudaErrorInvalidValue;
    }
    p.fused = strip_arguments<typename Config::Fused>(call, sizes + 5, 2 + p.sum_scales.take(operands + 2));
    p.ends = Config::kGrouped ? operands[2 + sizes[6]].as<int>() : nullptr;
    p.m = sizes[0], p.n = sizes[1], p.batches = sizes[3];
    p.tiles_m = tiles_m(call), p.k_tiles = k_tiles(call), p.parts = parts(call), p.count = count;
    int const tiles_n = blocks_for(p.n, Config::kN);
    p.by_parts = p.parts, p.by_matrix = p.tiles_m * tiles_n, p.by_band = Params::kBand * tiles_n;
    p.partials = static_cast<typename Mainloop::Sum*>(call.workspace);

    int const blocks = std::min(count, std::max<int64_t>(1, call.sms / Config::kBlocks)) * Config::kBlocks;
    status = ucutlass::launch(kernel, blocks, Mainloop::kThreads, Config::kSharedBytes, call.stream, Config::kBlocks, p);
    if constexpr (Config::kHasPartials) {
      if (!status) status = ucutlass::launch(sm100_add_parts<Config>, strips, 32, 0, call.stream, 1, p);
    }
    return status;
  }
};

}  // namespace ucutlass
