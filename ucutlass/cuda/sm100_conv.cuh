// A convolution on a B200, as the implicit GEMM of im2col.cuh on the mainloop of sm100_mainloop.cuh. One launch
// does every phase and group. The epilogue stores from registers, with the result's own strides.
#pragma once

#include "im2col.cuh"
#include "sm100_mainloop.cuh"

namespace ucutlass {

template <class Config, class Function>
struct Sm100ConvParams {
  using Mainloop = Sm100Mainloop<Config, Config::kK * Config::kElementBytes>;
  using Operands = Im2col<Config::kElementBytes, Config::kM, Config::kN / Config::kBlocks, Config::kK>;
  // A tile is the work of one block, or of a pair.
  static constexpr int kRows = Config::kBlocks * Config::kM;

  Operands operands;
  ConvShape<Function::kScalars> shape;
  // `tiles_m` counts those of all phases.
  Divisor<uint32_t> tiles_n, tiles_m;
  uint32_t count;

  // Only the loading thread uses the walk.
  struct Tile {
    int const (&phase)[3];
    TapWalk<Operands, Config::kBlocks == 2>& walk;
    int group, top, left, first, end;
  };

  // Tiles that read the same positions have neighbouring numbers, so that they meet in L2.
  template <class Visit>
  __device__ __forceinline__ void visit_tile(uint32_t index, int rank, Visit visit) const {
    int phase[3];
    int const left = tiles_n.take(index) * Config::kN;
    int const top = operands.phases.split(tiles_m.take(index), phase) * kRows, group = index;
    TapWalk<Operands, Config::kBlocks == 2> walk(operands, phase, group, top + rank * Config::kM,
                                                 left + rank * Config::kN / Config::kBlocks);
    visit(Tile{phase, walk, group, top, left, 0, operands.phases.k_tiles(phase)});
  }

  __device__ __forceinline__ void finish(Tile const& tile, int strip_top, float const* sums) const {
    // A slice's loads wait in the registers that the sums leave.
    constexpr int kSlice = Config::kN > 192 ? 16 : 32;
    int const row = tile.top + strip_top + threadIdx.x % 32 / 4;
    Pixel const pixels[] = {shape.pixel_of_row(row, tile.phase), shape.pixel_of_row(row + 8, tile.phase)};
    int const channel = tile.group * shape.outputs + tile.left + threadIdx.x % 4 * 2;
#pragma unroll
    for (int at = 0; at < Config::kN; at += kSlice) {
      shape.template store<Function, typename Config::Output, kSlice / 2>(sums + at / 2, pixels, channel + at,
                                                                          (tile.group + 1) * shape.outputs);
    }
  }
};

template <class Config, class Function>
__global__ void __launch_bounds__((Sm100ConvParams<Config, Function>::Mainloop::kThreads), 1)
    sm100_conv(__grid_constant__ Sm100ConvParams<Config, Function> const p) {
  using Mainloop = typename Sm100ConvParams<Config, Function>::Mainloop;
  extern __shared__ __align__(1024) char shared[];
  Mainloop mainloop{*reinterpret_cast<typename Mainloop::Shared*>(shared)};
  if (threadIdx.x == 0) p.operands.prefetch();

  auto const for_tiles = [&](auto visit) {
#pragma unroll 1
    for (uint32_t index = blockIdx.x / Config::kBlocks; index < p.count; index += gridDim.x / Config::kBlocks)
      p.visit_tile(index, mainloop.rank, visit);
  };
  mainloop.run(
      for_tiles, [](auto const& tile, char* a, char* b, uint64_t* barrier, int) { tile.walk.load_next(a, b, barrier); },
      [&](auto const& tile, auto const& sums) { p.finish(tile, mainloop.strip_top(), sums); });
}

template <class Config, class Function>
struct Sm100Conv {
  using Params = Sm100ConvParams<Config, Function>;

  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    auto* const kernel = sm100_conv<Config, Function>;
    // This comes first, because it gives a new thread the context that encoding a tensor map needs.
    if (int const status = allow_shared_memory<Sm100Conv>(reinterpret_cast<void const*>(kernel), Config::kSharedBytes))
      return status;
    Params p{};
    auto const& shape = p.shape = ConvShape<Function::kScalars>::template of<typename Config::Output>(call);
    int64_t const tiles_m = blocks_for(shape.position_count(), Params::kRows) * shape.phase_count();
    int64_t const tiles_n = blocks_for(shape.outputs, Config::kN), count = shape.groups * tiles_m * tiles_n;
    if (std::max(count, tiles_m * Params::kRows) > INT32_MAX || !p.operands.encode(shape, call, Config::kSplit))
      return cudaErrorInvalidValue;
    p.tiles_m = Divisor<uint32_t>::of(tiles_m), p.tiles_n = Divisor<uint32_t>::of(tiles_n), p.count = count;

    int const blocks = std::min(count, std::max<int64_t>(1, call.sms / Config::kBlocks)) * Config::kBlocks;
    return ucutlass::launch(kernel, blocks, Params::Mainloop::kThreads, Config::kSharedBytes, call.stream,
                            Config::kBlocks, p);
  }
};

}  // namespace ucutlass
