// Scales in f32 for each group of K, in a product of two 8-bit operands on a B200. The tensor cores cannot apply
// them, so each k-tile is a run of its own, and the warps scale its sums as they add them.
#pragma once

#include "sm100_mainloop.cuh"

namespace ucutlass {

// A's are [batch, rows, groups], and B's are [batch, groups, columns] in rows without gaps.
template <int Group, bool OfA, bool OfB>
struct GroupScales {
  Operand a, b;

  // Gives the number of tensors that are its own.
  int take(Operand const* tables) {
    if (OfA) a = tables[0];
    if (OfB) b = tables[OfA];
    return OfA + OfB;
  }

  // The loads start before the warp waits for the sums. Those past an edge repeat the last scale.
  template <int Columns>
  __device__ __forceinline__ auto of(Place strip, int k_tile) const {
    int const group = k_tile / (Group / kTileBytes);
    float rows[2] = {1.f, 1.f}, columns[Columns / 4];
#pragma unroll
    for (int half = 0; OfA && half < 2; ++half) {
      int64_t const row = min(strip.row_of(half), strip.bottom - 1);
      rows[half] = __ldg(a.as<float>() + strip.batch * a.stride[0] + row * a.stride[1] + group * a.stride[2]);
    }
    float const* const line = b.as<float>() + strip.batch * b.stride[0] + group * b.stride[1];
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      int const column = strip.column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      columns[i] = OfB ? __ldg(line + min(column, strip.columns - 1)) : 1.f;
    }
    return [=](int i, float sum) { return sum * columns[i / 4 * 2 + i % 2] * rows[i / 2 % 2]; };
  }
};

struct NoSumScales {
  int take(Operand const*) { return 0; }

  template <int Columns>
  __device__ __forceinline__ auto of(Place strip, int k_tile) const {
    return Unscaled{}(strip, k_tile);
  }
};

template <class Config>
typename Config::SumScales sum_scales_of(int);
template <class Config>
NoSumScales sum_scales_of(...);
template <class Config>
using SumScalesOf = decltype(sum_scales_of<Config>(0));

}  // namespace ucutlass
