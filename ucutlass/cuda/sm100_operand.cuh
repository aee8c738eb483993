// One operand's part of a k-tile on a B200: how TMA brings it into shared memory, and how tcgen05.mma finds it.
#pragma once

#include <numeric>

#include "cute/arch/copy_sm90_tma.hpp"
#include "cute/arch/mma_sm100_desc.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/cuda_host_adapter.hpp"

#include "call.cuh"

namespace ucutlass {

// The bytes of K in a usual k-tile, and in one tcgen05.mma.
constexpr int kTileBytes = 128, kStepBytes = 32;

// A K-major tile is one swizzled panel. Any other is cut across its rows into panels, whose lines run along
// those rows and are as long as a swizzle.
template <class Config, int Rows, bool KMajor, int TileBytes = kTileBytes>
struct OperandTile {
  static constexpr int kSize = Config::kElementBytes, kDepth = TileBytes / kSize, kBytes = Rows * TileBytes;
  static constexpr int kPitch = KMajor ? TileBytes : std::gcd(128, Rows * kSize);
  static constexpr int kPanelRows = KMajor ? Rows : kPitch / kSize, kPanelBytes = kPanelRows * TileBytes;
  // What a descriptor gains from one tcgen05.mma to the next.
  static constexpr int kStep = (KMajor ? kStepBytes : kStepBytes / kSize * kPitch) / 16;

  CUtensorMap map;
  // False if one matrix serves the whole batch.
  bool is_batched;

  static __device__ __forceinline__ uint64_t descriptor(char const* tile) {
    using Swizzle = cute::UMMA::LayoutType;
    cute::UMMA::SmemDescriptor fields;
    fields.version_ = 1;
    fields.leading_byte_offset_ = KMajor ? 1 : kPanelBytes / 16;
    fields.stride_byte_offset_ = 8 * kPitch / 16;
    fields.layout_type_ = uint8_t(kPitch == 128  ? Swizzle::SWIZZLE_128B
                                  : kPitch == 64 ? Swizzle::SWIZZLE_64B
                                                 : Swizzle::SWIZZLE_32B);
    return fields.desc_ | (uint32_t(__cvta_generic_to_shared(tile)) & 0x3ffff) / 16;
  }

  // TMA gives zeros outside the tensor. In a pair, both blocks' loads complete on the first block's barrier.
  __device__ __forceinline__ void load(char* tile, uint64_t* barrier, int batch, int row, int k_tile) const {
    using Load = std::conditional_t<Config::kBlocks == 2, cute::SM100_TMA_2SM_LOAD_3D, cute::SM90_TMA_LOAD_3D>;
#pragma unroll
    for (int panel = 0; panel < Rows / kPanelRows; ++panel, row += kPanelRows) {
      Load::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), tile + panel * kPanelBytes,
                 KMajor ? k_tile * kDepth : row, KMajor ? row : k_tile * kDepth, is_batched ? batch : 0);
    }
  }

  // `tensor` is [batch, lines, elements].
  bool encode(Operand const& tensor, cuuint64_t batches, cuuint64_t rows, cuuint64_t k) {
    is_batched = tensor.stride[0];
    cuuint64_t const extents[] = {KMajor ? k : rows, KMajor ? rows : k, is_batched ? batches : 1};
    cuuint64_t const pitch = tensor.stride[1] * kSize;
    cuuint64_t const strides[] = {pitch, is_batched ? tensor.stride[0] * kSize : pitch * extents[1]};
    cuuint32_t const box[] = {kPitch / kSize, KMajor ? Rows : kDepth, 1}, ones[] = {1, 1, 1};
    // A load of TFLOAT32 rounds to nearest, where the tensor cores would truncate.
    auto const type = kSize == 4   ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                      : kSize == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    auto const swizzle = kPitch == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : kPitch == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                        : CU_TENSOR_MAP_SWIZZLE_32B;
    return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                               &map, type, 3, tensor.data, extents, strides, box, ones,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
};

}  // namespace ucutlass
