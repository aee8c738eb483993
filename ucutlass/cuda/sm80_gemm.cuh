// A GEMM on Ampere and Ada. Its epilogue is a function of strips.
#pragma once

#include "gather.cuh"
#include "sm80_mainloop.cuh"
#include "strips.cuh"
#include "sums.cuh"

namespace ucutlass {

// For operands without block scales. sm120_scales.cuh has the other kind.
struct NoScales {
  static constexpr int kBytes = 0;
  struct Arguments {};
  static Arguments arguments(Call const&, int64_t const*) { return {}; }
  __device__ __forceinline__ NoScales(Arguments, int, int, int) {}
};

template <class Config, class Scales>
struct Sm80Params {
  Operand a, b;
  int const* ends;
  int m, n, batches, tiles_m, tiles_n;
  int64_t row_bytes;
  StripArguments<typename Config::Fused> fused;
  RowsOf<Config> rows;
  typename Scales::Arguments scales;
};

// Rows past the end repeat the last, and their sums are dropped.
template <class Tile, class Scales>
struct MatrixRows {
  char const *rows[Tile::kTurnsA], *columns[Tile::kTurnsB];
  int64_t byte, row_bytes;
  Scales scales;

  __device__ __forceinline__ Chunk chunk(char const* row) const {
    return {row + (byte < row_bytes ? byte : 0), chunk_bytes(row_bytes - byte)};
  }
  __device__ __forceinline__ Chunk a(int turn) const { return chunk(rows[turn]); }
  __device__ __forceinline__ Chunk b(int turn) const { return chunk(columns[turn]); }
  __device__ __forceinline__ void advance() { byte += Tile::kRowBytes; }
};

template <class Config, class Scales>
__global__ void __launch_bounds__(Sm80Tile<Config>::kThreads) sm80_gemm(Sm80Params<Config, Scales> const p) {
  wait_for_earlier_grids();
  using Tile = Sm80Tile<Config, Scales::kBytes>;
  // Blocks run down bands of 8 tiles, so that those that run together share operands in L2.
  int const batch = blockIdx.x / (p.tiles_m * p.tiles_n), tile = blockIdx.x % (p.tiles_m * p.tiles_n);
  int const band = tile / (8 * p.tiles_n) * 8, height = min(8, p.tiles_m - band),
            within = tile - band * p.tiles_n;
  int const top = (band + within % height) * Tile::kM, left = within / height * Tile::kN;

  Place place{batch, top + Tile::top(), left + Tile::left(), 0, p.m, p.n};
  if constexpr (Config::kGrouped) {
    if (batch > 0) place.top = max(p.ends[batch - 1], 0);
    if (batch + 1 < p.batches) place.bottom = min(p.ends[batch], p.m);
    if (max(place.top, top) >= min(place.bottom, top + Tile::kM)) return;
  }

  MatrixRows<Tile, Scales> source{{}, {}, Tile::copied_byte(), p.row_bytes, {p.scales, batch, top, left}};
  auto const line = [&](Operand const& tensor, int64_t row) {
    return tensor.as<char>() + (batch * tensor.stride[0] + row * tensor.stride[1]) * Config::kElementBytes;
  };
#pragma unroll
  for (int turn = 0; turn < Tile::kTurnsA; ++turn)
    source.rows[turn] = line(p.a, p.rows(batch, min(top + Tile::copied_row(turn), p.m - 1)));
#pragma unroll
  for (int turn = 0; turn < Tile::kTurnsB; ++turn)
    source.columns[turn] = line(p.b, min(left + Tile::copied_row(turn), p.n - 1));
  Tile product;
  product.run(source, blocks_for(p.row_bytes, Tile::kRowBytes));

#pragma unroll
  for (int i = 0; i < Tile::kWarpM / kStripRows; ++i, place.row += kStripRows) {
    float strip[Tile::kWarpN / 2];
#pragma unroll
    for (int at = 0; at < Tile::kWarpN / 2; ++at) strip[at] = as_float<Config::kKeepsIntegers>(product.sums[i][at / 4][at % 4]);
    finish_strip(p.fused, strip, place);
  }
}

// tensors: the stores, A, B and the epilogue's loads, each as [batch, lines, elements], then the groups' ends.
// sizes: M, N, K as stored, the batch or the groups, and the numbers of stores and loads.
template <class Config, class Scales = NoScales>
struct Sm80Gemm {
  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    Operand const* operands = call.tensors + call.sizes[4];
    int const* ends = Config::kGrouped ? operands[2 + call.sizes[5]].as<int>() : nullptr;
    Sm80Params<Config, Scales> p{operands[0],        operands[1],        ends,
                                 int(call.sizes[0]), int(call.sizes[1]), int(call.sizes[3])};
    p.scales = Scales::arguments(call, call.sizes + 4);
    p.fused = strip_arguments<typename Config::Fused>(call, call.sizes + 4);
    p.rows = RowsOf<Config>::of(call);
    p.tiles_m = blocks_for(p.m, Config::kM), p.tiles_n = blocks_for(p.n, Config::kN);
    p.row_bytes = call.sizes[2] * Config::kElementBytes;
    return Sm80Tile<Config, Scales::kBytes>::launch(sm80_gemm<Config, Scales>, p,
                                                    int64_t(p.batches) * p.tiles_m * p.tiles_n, call.stream);
  }
};

}  // namespace ucutlass
