// The operands of a convolution as an implicit GEMM: rows are positions, columns are output channels, and K
// runs over taps and input channels. im2col TMA gathers the rows. The geometry is a run-time argument.
#pragma once

#include <algorithm>

#include "cute/arch/copy_sm100_tma.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/cuda_host_adapter.hpp"

#include "conv_shape.cuh"

namespace ucutlass {

constexpr int kMostStride = 8;

// The phases of one tile of positions have neighbouring numbers, so that they meet in L2. They cost unequal
// work, and are shuffled so that no SM gets the same one every time.
struct Phases {
  Divisor<uint32_t> all, along[3];
  Taps taps[3][kMostStride];
  int channel_tiles;

  // Gives the tile of positions.
  CUTLASS_DEVICE int split(uint32_t number, int (&phase)[3]) const {
    uint32_t shuffled = all.take(number);
    shuffled += number * 0x9e3779b1u >> 24;
    take_indices(along, shuffled, phase);
    return number;
  }

  // A phase that no tap reaches multiplies one k-tile of zeros, and gets its epilogue like any other.
  CUTLASS_DEVICE int k_tiles(int const (&phase)[3]) const {
    return max(1,
               taps[0][phase[0]].count * taps[1][phase[1]].count * taps[2][phase[2]].count * channel_tiles);
  }
};

// The input is [groups * batch, D, H, W, channels], and the weights are [taps, output channels, channels].
// A block loads Rows of one and Columns of the other, Depth channels at a time.
template <int ElementBytes, int Rows, int Columns, int Depth>
struct Im2col {
  static constexpr int kDepth = Depth;

  CUtensorMap input, weights;
  Phases phases;
  Divisor<uint32_t> positions[3];
  int reach[3], corner[3], size[3], batch, outputs, spatial;

  CUTLASS_DEVICE void prefetch() const {
    cute::prefetch_tma_descriptor(&input);
    cute::prefetch_tma_descriptor(&weights);
  }

  // With `is_split`, each channel has a high and a low part (see elements.cuh).
  template <class Shape>
  bool encode(Shape const& shape, Call const& call, bool is_split) {
    int const channels = is_split ? 2 * kSplitBlock * blocks_for(shape.inputs, kSplitBlock) : shape.inputs;
    set_geometry(shape, channels);
    return encode_maps(shape, call, channels);
  }

 private:
  // One box serves all phases: it starts at the least shift of any, and a tap's offset counts from there.
  template <class Shape>
  void set_geometry(Shape const& shape, int channels) {
    phases.all = Divisor<uint32_t>::of(shape.phase_count());
    phases.channel_tiles = blocks_for(channels, Depth);
    for (int a = 0; a < 3; ++a) {
      Axis const axis = shape.axis[a];
      corner[a] = 0;
      for (int phase = 0; phase < axis.phases(); ++phase) {
        Taps const taps = phases.taps[a][phase] = axis.taps(phase);
        if (!taps.count) continue;
        corner[a] = std::min({corner[a], taps.shift, taps.shift + (taps.count - 1) * taps.shift_step});
      }
      phases.along[a] = shape.phases[a], positions[a] = shape.positions[a];
      reach[a] = axis.reach(), size[a] = axis.size;
    }
    batch = shape.batch, outputs = shape.outputs, spatial = shape.spatial;
  }

  template <class Shape>
  bool encode_maps(Shape const& shape, Call const& call, cuuint64_t channels) {
    auto const type = ElementBytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    constexpr int kBytes = Depth * ElementBytes;
    auto const swizzle = kBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : kBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                        : CU_TENSOR_MAP_SWIZZLE_32B;
    cuuint64_t const pitch = blocks_for(channels * ElementBytes, 16) * 16;

    cuuint64_t extents[5] = {channels}, strides[4] = {pitch};
    cuuint32_t steps[] = {1, 1, 1, 1, 1};
    int lower[3], upper[3];
    for (int i = 0; i < spatial; ++i) {
      int const a = 2 - i;
      Axis const axis = shape.axis[a];
      extents[1 + i] = shape.input[a], strides[1 + i] = strides[i] * shape.input[a], steps[1 + i] = reach[a];
      lower[i] = corner[a];
      upper[i] = axis.transposed ? lower[i] + int(positions[a].value) - shape.input[a]
                                 : axis.padding + axis.extra - (axis.size - 1) * axis.dilation;
    }
    extents[1 + spatial] = cuuint64_t(batch) * shape.groups;
    CUresult const of_input = CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeIm2col)(
        &input, type, spatial + 2, call.tensors[1].data, extents, strides, lower, upper, Depth, Rows, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

    cuuint64_t const columns = cuuint64_t(shape.groups) * outputs, taps = size[0] * size[1] * size[2];
    cuuint64_t const weight_extents[] = {channels, columns, taps}, weight_strides[] = {pitch, pitch * columns};
    cuuint32_t const box[] = {Depth, Columns, 1}, ones[] = {1, 1, 1};
    CUresult const of_weights = CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
        &weights, type, 3, call.tensors[2].data, weight_extents, weight_strides, box, ones,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return of_input == CUDA_SUCCESS && of_weights == CUDA_SUCCESS;
  }
};

// Loads the k-tiles of one tile in their order. In a pair of blocks, which only a B200 has, the loads of both
// complete on the first block's barrier.
template <class Operands, bool InPair = false>
struct TapWalk {
  template <class Single, class Pair>
  using Load = std::conditional_t<InPair, Pair, Single>;

  Operands const& p;
  Taps const d, h, w;
  int at[3], image, column, channel, td = 0, th = 0, tw = 0;

  // `row` counts the positions of the phase, and `left` the group's output channels.
  CUTLASS_DEVICE TapWalk(Operands const& p, int const (&phase)[3], int group, uint32_t row, int left)
      : p(p), d(p.phases.taps[0][phase[0]]), h(p.phases.taps[1][phase[1]]), w(p.phases.taps[2][phase[2]]) {
    take_indices(p.positions, row, at);
    image = group * p.batch + row, column = group * p.outputs + left;
#pragma unroll
    for (int a = 0; a < 3; ++a) at[a] = at[a] * p.reach[a] + p.corner[a];
    // Past the last channel, TMA gives zeros.
    channel = d.count && h.count && w.count ? 0 : p.phases.channel_tiles;
  }

  CUTLASS_DEVICE void load_next(void* rows, void* columns, uint64_t* barrier) {
    using namespace cute;
    uint16_t const z = d.shift + td * d.shift_step - p.corner[0], y = h.shift + th * h.shift_step - p.corner[1];
    uint16_t const x = w.shift + tw * w.shift_step - p.corner[2];
    int const c = channel * Operands::kDepth;
    if (p.spatial == 3) {
      Load<SM90_TMA_LOAD_IM2COL_5D, SM100_TMA_2SM_LOAD_IM2COL_5D>::copy(&p.input, barrier, rows, c, at[2], at[1],
                                                                        at[0], image, x, y, z);
    } else if (p.spatial == 2) {
      Load<SM90_TMA_LOAD_IM2COL_4D, SM100_TMA_2SM_LOAD_IM2COL_4D>::copy(&p.input, barrier, rows, c, at[2], at[1],
                                                                        image, x, y);
    } else {
      Load<SM90_TMA_LOAD_IM2COL_3D, SM100_TMA_2SM_LOAD_IM2COL_3D>::copy(&p.input, barrier, rows, c, at[2], image, x);
    }
    int const tap =
        ((d.first + td * d.step) * p.size[1] + h.first + th * h.step) * p.size[2] + w.first + tw * w.step;
    Load<SM90_TMA_LOAD_3D, SM100_TMA_2SM_LOAD_3D>::copy(
        &p.weights, barrier, uint64_t(TMA::CacheHintSm90::EVICT_NORMAL), columns, c, column, tap);
    if (++channel < p.phases.channel_tiles) return;
    channel = 0;
    if (++tw == w.count) tw = 0, ++th;
    if (th == h.count) th = 0, ++td;
  }
};

}  // namespace ucutlass
