// A convolution as an implicit GEMM on Ampere and Ada. Each thread gathers its own rows of the input.
#pragma once

#include "conv_shape.cuh"
#include "sm80_mainloop.cuh"

namespace ucutlass {

// The input is [groups * batch, D, H, W, channels], and the weights are [taps, output channels, channels].
template <class Function>
struct Sm80ConvParams {
  ConvShape<Function::kScalars> shape;
  char const *input, *weights;
  int row_bytes, pitch;
  Divisor<uint32_t> tiles_n, tiles_m;
};

template <class Tile, class Params>
struct GatheredRows {
  Params const& p;
  Taps taps[3];
  int image[Tile::kTurnsA], corner[Tile::kTurnsA][3], column[Tile::kTurnsB];
  int byte, tap[3];

  __device__ __forceinline__ Chunk a(int turn) const {
    int64_t pixel = image[turn];
    bool inside = byte < p.row_bytes;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      int const at = corner[turn][axis] + tap[axis] * taps[axis].shift_step;
      inside &= unsigned(at) < unsigned(p.shape.input[axis]);
      pixel = pixel * p.shape.input[axis] + at;
    }
    return {p.input + (inside ? pixel * p.pitch + byte : 0), inside ? chunk_bytes(p.row_bytes - byte) : 0};
  }

  __device__ __forceinline__ Chunk b(int turn) const {
    int64_t line = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      line = line * p.shape.axis[axis].size + taps[axis].first + tap[axis] * taps[axis].step;
    line = line * p.shape.groups * p.shape.outputs + column[turn];
    return {p.weights + line * p.pitch + (byte < p.row_bytes ? byte : 0), chunk_bytes(p.row_bytes - byte)};
  }

  __device__ __forceinline__ void advance() {
    byte += Tile::kRowBytes;
    if (byte - Tile::copied_byte() < p.row_bytes) return;
    byte = Tile::copied_byte();
    if (++tap[2] == taps[2].count) tap[2] = 0, ++tap[1];
    if (tap[1] == taps[1].count) tap[1] = 0, ++tap[0];
  }
};

template <class Config, class Function>
__global__ void __launch_bounds__(Sm80Tile<Config>::kThreads) sm80_conv(Sm80ConvParams<Function> const p) {
  wait_for_earlier_grids();
  using Tile = Sm80Tile<Config>;
  auto const& shape = p.shape;
  uint32_t group = blockIdx.x;
  int phase[3], position[3];
  int const left = p.tiles_n.take(group) * Tile::kN;
  take_indices(shape.phases, group, phase);
  int const top = p.tiles_m.take(group) * Tile::kM, end = (group + 1) * shape.outputs;

  GatheredRows<Tile, Sm80ConvParams<Function>> source{p};
  source.byte = Tile::copied_byte();
  int k_tiles = blocks_for(p.row_bytes, Tile::kRowBytes);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    k_tiles *= (source.taps[axis] = shape.axis[axis].taps(phase[axis])).count;
#pragma unroll
  for (int turn = 0; turn < Tile::kTurnsA; ++turn) {
    uint32_t image = top + Tile::copied_row(turn);
    take_indices(shape.positions, image, position);
    source.image[turn] = group * shape.batch + min(int(image), shape.batch - 1);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      source.corner[turn][axis] = position[axis] * shape.axis[axis].reach() + source.taps[axis].shift;
  }
#pragma unroll
  for (int turn = 0; turn < Tile::kTurnsB; ++turn)
    source.column[turn] = min(end - shape.outputs + left + Tile::copied_row(turn), end - 1);
  Tile product;
  product.run(source, k_tiles);

  int const first = end - shape.outputs + left + Tile::left() + threadIdx.x % 4 * 2;
#pragma unroll
  for (int down = 0; down < Tile::kWarpM / 16; ++down) {
    Pixel pixels[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      pixels[half] = shape.pixel_of_row(top + Tile::top() + down * 16 + half * 8 + threadIdx.x % 32 / 4, phase);
    shape.template store<Function, typename Config::Output, Tile::kWarpN / 2>(product.sums[down][0], pixels,
                                                                              first, end);
  }
}

template <class Config, class Function>
struct Sm80Conv {
  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    Sm80ConvParams<Function> p{ConvShape<Function::kScalars>::template of<typename Config::Output>(call),
                               call.tensors[1].as<char>(), call.tensors[2].as<char>()};
    auto const& shape = p.shape;
    p.row_bytes = Config::kElementBytes *
                  (Config::kSplit ? 2 * kSplitBlock * blocks_for(shape.inputs, kSplitBlock) : shape.inputs);
    p.pitch = blocks_for(p.row_bytes, 16) * 16;
    int64_t const positions = shape.position_count();
    if (positions > INT32_MAX - Config::kM) return cudaErrorInvalidValue;
    p.tiles_m = Divisor<uint32_t>::of(blocks_for(positions, Config::kM));
    p.tiles_n = Divisor<uint32_t>::of(blocks_for(shape.outputs, Config::kN));
    int64_t const blocks = int64_t(shape.groups) * p.tiles_m.value * shape.phase_count() * p.tiles_n.value;
    return Sm80Tile<Config>::launch(sm80_conv<Config, Function>, p, blocks, call.stream);
  }
};

}  // namespace ucutlass
