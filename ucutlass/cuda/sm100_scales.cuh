// Block scales for the GEMM of sm100_gemm.cuh. TMA adds a k-tile's packed scales to its stage, and the thread that
// multiplies copies them to tensor memory, where tcgen05.mma applies them.
#pragma once

#include "cute/arch/copy_sm100_tma.hpp"

#include "block_scales.cuh"
#include "sm100_gemm.cuh"

namespace ucutlass {

// The packed scales of one operand, whose runs have 32 rows. TMA sees them in lines of 64 words.
template <int Rows, int Words>
struct ScaleTile {
  static constexpr int kLine = 64, kPlaces = blocks_for(Rows, 128) * 128;
  static constexpr int kBytes = 4 * Words * kPlaces, kLines = Words * kPlaces / kLine;
  // Each 128 words fill four columns of tensor memory, in every quarter of its lanes.
  static constexpr int kWordColumns = kPlaces / 32, kColumns = Words * kWordColumns;

  CUtensorMap map;
  int lines_of_tile;
  bool is_batched;

  __device__ __forceinline__ int first_line(int row, int k_tile) const {
    return row / Rows * lines_of_tile + k_tile * kLines;
  }

  // Each of `loaders` blocks loads a share of a k-tile.
  bool encode(Operand const& packed, cuuint64_t batches, int64_t rows, int64_t k_tiles, cuuint32_t loaders) {
    cuuint64_t const lines = blocks_for(rows, Rows) * k_tiles * kLines;
    is_batched = packed.stride[0], lines_of_tile = k_tiles * kLines;
    cuuint64_t const extents[] = {kLine, lines, is_batched ? batches : 1}, strides[] = {4 * kLine, 4 * kLine * lines};
    cuuint32_t const box[] = {kLine, kLines / loaders, 1}, ones[] = {1, 1, 1};
    return lines <= INT32_MAX / 2 &&
           CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                               &map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, packed.data, extents, strides, box, ones,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
};

template <class Config>
struct Sm100Scales<Config, std::void_t<typename Config::Format>> {
  static constexpr int kBlocks = Config::kBlocks, kSteps = kTileBytes / kStepBytes;
  static constexpr int kWords = kTileBytes / Config::Format::kGroupBytes / 4, kStepsOfWord = kSteps / kWords;
  static constexpr bool kIsNvfp4 = std::is_same_v<typename Config::Format, Nvfp4>;
  using A = ScaleTile<Config::kM, kWords>;
  using B = ScaleTile<Config::kN, kWords>;
  static constexpr int kBytes = A::kBytes + B::kBytes;
  // Each set of sums has 256 columns. A's scales lie at the end of the first set, and B's at that of the second.
  static constexpr int kColumnA = 256 - A::kColumns, kColumnB = 512 - B::kColumns;
  static_assert(Config::kM == 128 && Config::kN + B::kColumns <= 256, "the legality rules allow too large a tile");

  A a;
  B b;

  // sizes: those of Sm100Gemm.
  bool encode(Call const& call) {
    int64_t const *sizes = call.sizes, k_tiles = blocks_for(sizes[2], kTileBytes);
    Operand const* packed = packed_scales(call, sizes + 5);
    return a.encode(packed[0], sizes[3], sizes[0], k_tiles, 1) && b.encode(packed[1], sizes[3], sizes[1], k_tiles, kBlocks);
  }

  // Both blocks of a pair need all of B's scales, so each loads half of them for both.
  __device__ __forceinline__ void load(char* to, uint64_t* barrier, Place const& place, int rank, int k_tile) const {
    constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    int const line_a = a.first_line(place.row + rank * Config::kM, k_tile), batch_a = a.is_batched ? place.batch : 0;
    int const line_b = b.first_line(place.column, k_tile), batch_b = b.is_batched ? place.batch : 0;
    if constexpr (kBlocks == 1) {
      cute::SM90_TMA_LOAD_3D::copy(&a.map, barrier, kHint, to, 0, line_a, batch_a);
      cute::SM90_TMA_LOAD_3D::copy(&b.map, barrier, kHint, to + A::kBytes, 0, line_b, batch_b);
    } else {
      cute::SM100_TMA_2SM_LOAD_3D::copy(&a.map, barrier, kHint, to, 0, line_a, batch_a);
      cute::SM100_TMA_2SM_LOAD_MULTICAST_3D::copy(&b.map, barrier, 0b11, kHint, to + A::kBytes + rank * B::kBytes / 2,
                                                  0, line_b + rank * B::kLines / 2, batch_b);
    }
  }

  // Each copy takes 32 rows of 16 bytes, without a swizzle.
  template <int Columns>
  static __device__ __forceinline__ void copy(uint32_t to, char const* from) {
    cute::UMMA::SmemDescriptor fields;
    fields.version_ = 1, fields.stride_byte_offset_ = 8;
    uint64_t const first = fields.desc_ | (uint32_t(__cvta_generic_to_shared(from)) & 0x3ffff) / 16;
#pragma unroll
    for (int column = 0; column < Columns; column += 4) {
      asm volatile("tcgen05.cp.cta_group::%0.32x128b.warpx4 [%1], %2;" ::"n"(kBlocks), "r"(to + column),
                   "l"(first + 8 * column)
                   : "memory");
    }
  }

  // `byte` says which scale of each word an MXFP8 product takes.
  static __device__ __forceinline__ uint32_t instruction(int byte) {
    cute::UMMA::InstrDescriptorBlockScaled fields{};
    fields.a_format_ = fields.b_format_ = uint8_t(Config::kFormat);
    fields.scale_format_ = uint8_t(kIsNvfp4 ? cute::UMMA::ScaleFormat::UE4M3 : cute::UMMA::ScaleFormat::UE8M0);
    fields.a_sf_id_ = fields.b_sf_id_ = byte;
    fields.m_dim_ = kBlocks * Config::kM / 16, fields.n_dim_ = Config::kN / 8;
    return fields.desc_;
  }

  // One thread's copies and products run in their order, so one place serves the scales of all k-tiles. `memory`
  // is the first column that the block has.
  static __device__ __forceinline__ void multiply(uint32_t memory, uint32_t sums, uint64_t rows, uint64_t columns,
                                                  char const* scales, bool adds) {
    copy<A::kColumns>(memory + kColumnA, scales);
    copy<B::kColumns>(memory + kColumnB, scales + A::kBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, rows += kStepBytes / 16, columns += kStepBytes / 16) {
      int const word = step / kStepsOfWord;
#define UCUTLASS_MMA(kind)                                                                                    \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %7, 0; tcgen05.mma.cta_group::%0.kind::" kind                   \
               " [%1], %2, %3, %4, [%5], [%6], p;}" ::"n"(kBlocks),                                           \
               "r"(sums), "l"(rows), "l"(columns), "r"(instruction(step % kStepsOfWord)),                     \
               "r"(memory + kColumnA + word * A::kWordColumns), "r"(memory + kColumnB + word * B::kWordColumns), \
               "r"(int(adds || step))                                                                         \
               : "memory")
      if constexpr (kIsNvfp4) UCUTLASS_MMA("mxf4nvf4.block_scale.scale_vec::4X");
      else UCUTLASS_MMA("mxf8f6f4.block_scale");
#undef UCUTLASS_MMA
    }
  }
};

}  // namespace ucutlass
