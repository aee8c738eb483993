// A convolution's sizes, and which taps reach which results. Missing spatial axes have the size 1.
//
// Along an axis, a transposed convolution of stride s is s ordinary ones of stride 1, its phases: phase r
// makes the results r, r + s, ..., from those taps that land on an element of the input and not between two.
#pragma once

#include "call.cuh"
#include "divisor.cuh"
#include "guarded_stores.cuh"
#include "loads.cuh"
#include "scalar.cuh"

namespace ucutlass {

constexpr int kMostLoads = 8;

// Tap j of a phase is the weight `first + j * step`. For position q it reads `q * reach + shift + j *
// shift_step`.
struct Taps {
  int first, step, count, shift, shift_step;
};

struct Axis {
  int size, stride, padding, dilation, extra;
  bool transposed;

  __host__ __device__ constexpr int phases() const { return transposed ? stride : 1; }
  __host__ __device__ constexpr int reach() const { return transposed ? 1 : stride; }

  __host__ __device__ constexpr Taps taps(int phase) const {
    if (!transposed) return {0, 1, size, -padding, dilation};
    int step = 1, first = 0;
    while (step * dilation % stride) ++step;
    while (first < step && (phase + padding - first * dilation) % stride) ++first;
    if (first == step || first >= size) return {0, 1, 0, 0, 0};
    return {first, step, (size - first + step - 1) / step, (phase + padding - first * dilation) / stride,
            -step * dilation / stride};
  }
};

// Where a result lies, for a channel of 0: in its tensor, and in a channels-first and a channels-last
// operand.
struct Pixel {
  int64_t stored, first, last;
  int plane;
  bool exists;
};

// Takes three indices off a number, the last first.
__device__ __forceinline__ void take_indices(Divisor<uint32_t> const (&sizes)[3], uint32_t& number,
                                             int (&at)[3]) {
#pragma unroll
  for (int a = 2; a >= 0; --a) at[a] = sizes[a].take(number);
}

// tensors: the result as [batch, channels, D, H, W], the input, the weights, then the epilogue's operands.
// sizes: batch, groups, a group's input and output channels, the input's D, H, W and the result's; then
// whether it is transposed, how many spatial axes and operands there are, and each axis's Axis.
template <int Scalars>
struct ConvShape {
  int batch, groups, inputs, outputs, spatial;
  int input[3], output[3];
  Axis axis[3];
  Divisor<uint32_t> positions[3], phases[3];  // of one phase; along an axis
  Operand result;
  bool has_pairs;  // whether each even channel of a group is aligned with the next one beside it
  void const* loads[kMostLoads];
  float scalars[Scalars];

  template <class Output>
  static ConvShape of(Call const& call) {
    int64_t const* sizes = call.sizes;
    ConvShape shape{};
    shape.batch = sizes[0], shape.groups = sizes[1], shape.inputs = sizes[2], shape.outputs = sizes[3];
    shape.spatial = sizes[11];
    for (int a = 0; a < 3; ++a) {
      int64_t const* own = sizes + 13 + 5 * a;
      shape.input[a] = sizes[4 + a], shape.output[a] = sizes[7 + a];
      shape.axis[a] = {int(own[0]), int(own[1]), int(own[2]), int(own[3]), int(own[4]), sizes[10] != 0};
      shape.phases[a] = Divisor<uint32_t>::of(shape.axis[a].phases());
      shape.positions[a] = Divisor<uint32_t>::of(blocks_for(shape.output[a], shape.axis[a].phases()));
    }
    shape.result = call.tensors[0];
    shape.has_pairs =
        shape.outputs % 2 == 0 &&
        reinterpret_cast<uintptr_t>(shape.result.data) % (2 * sizeof(typename Output::Bits)) == 0;
    for (int a = 0; a < 5; ++a)
      shape.has_pairs &= a == 1 ? shape.result.stride[a] == 1 : shape.result.stride[a] % 2 == 0;
    for (int i = 0; i < sizes[12]; ++i) shape.loads[i] = call.tensors[3 + i].data;
    for (int i = 0; i < Scalars; ++i) shape.scalars[i] = call.scalars[i];
    return shape;
  }

  __host__ __device__ int phase_count() const { return phases[0].value * phases[1].value * phases[2].value; }

  // Those of one phase, in all images. They are the rows of an implicit GEMM.
  int64_t position_count() const {
    return int64_t(batch) * positions[0].value * positions[1].value * positions[2].value;
  }

  // One that does not exist gets the place of one that does, so that the epilogue may load from it.
  __device__ __forceinline__ Pixel pixel(int image, int const (&position)[3], int const (&phase)[3]) const {
    bool exists = image < batch;
    image = min(image, batch - 1);
    int64_t stored = image * result.stride[0], within = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      int const wanted = position[a] * phases[a].value + phase[a], at = min(wanted, output[a] - 1);
      exists &= wanted == at;
      stored += at * result.stride[2 + a];
      within = within * output[a] + at;
    }
    int const channels = groups * outputs;
    return {stored, image * channels * area() + within, (image * area() + within) * channels,
            image * channels, exists};
  }

  __device__ __forceinline__ Pixel pixel_of_row(uint32_t row, int const (&phase)[3]) const {
    int position[3];
    take_indices(positions, row, position);
    return pixel(row, position, phase);
  }

  __device__ __forceinline__ int64_t area() const { return int64_t(output[0]) * output[1] * output[2]; }

  template <class Function>
  __device__ __forceinline__ float finish(float sum, Pixel const& pixel, int channel) const {
    return Function::apply(scalars, sum, channel, pixel.plane + channel, pixel.first + channel * area(),
                           pixel.last + channel, loads[0], loads[1], loads[2], loads[3], loads[4], loads[5],
                           loads[6], loads[7]);
  }

  // Finishes and stores sums in a tensor core's order: two channels of a row, then the same of the row 8
  // below. `channel` is that of the first, and `beyond` ends the group's. Its one branch goes the same way in
  // all tiles.
  template <class Function, class Output, int Size>
  __device__ __forceinline__ void store(float const* sums, Pixel const (&pixels)[2], int channel,
                                        int beyond) const {
    using Bits = typename Output::Bits;
    using Pair = std::conditional_t<sizeof(Bits) == 4, uint64_t, uint32_t>;
    Bits values[Size];
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      int const own = min(channel + i / 4 * 8 + i % 2, beyond - 1);
      values[i] = Output::encode(finish<Function>(sums[i], pixels[i / 2 % 2], own));
    }
    int64_t const step = result.stride[1];
    Bits* const first = result.as<Bits>() + channel * step;
    Bits* const rows[] = {first + pixels[0].stored, first + pixels[1].stored};
    auto const exists = [&](int i) {
      return pixels[i / 2 % 2].exists & (i / 4 * 8 + i % 2 < beyond - channel);
    };
    if (has_pairs) {
#pragma unroll
      for (int i = 0; i < Size; i += 2)
        store_bits_if(exists(i), rows[i / 2 % 2] + i / 4 * 8,
                      values[i] | Pair(values[i + 1]) << 8 * sizeof(Bits));
    } else {
#pragma unroll
      for (int i = 0; i < Size; ++i)
        store_bits_if(exists(i), rows[i / 2 % 2] + (i / 4 * 8 + i % 2) * step, values[i]);
    }
  }
};

}  // namespace ucutlass
