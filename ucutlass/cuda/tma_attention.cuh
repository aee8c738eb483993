// What the attention kernels of Hopper and the B200 share: TMA brings tiles of keys and values into two rings, and
// the tensor cores read them by descriptors.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/cuda_host_adapter.hpp"

#include "attention.cuh"

namespace ucutlass {

template <class Config>
struct TmaAttentionParams {
  CUtensorMap k, v;
  AttentionParams<Config> p;
};

// The barriers of a ring of tiles.
template <int Stages>
struct TileRing {
  cutlass::arch::ClusterTransactionBarrier full[Stages];
  cutlass::arch::ClusterBarrier empty[Stages];

  __device__ __forceinline__ void init(int readers) {
    for (int stage = 0; stage < Stages; ++stage) full[stage].init(1), empty[stage].init(readers);
  }

  __device__ __forceinline__ void wait(uint32_t tile) { full[tile % Stages].wait(tile / Stages % 2); }

  __device__ __forceinline__ void release(uint32_t tile) {
    if (threadIdx.x % 32 == 0) empty[tile % Stages].arrive();
  }

  // An axis with the stride 0 has the size 1 in the tensor map. TMA gives zeros outside the tensor.
  template <class Tile, class Block>
  __device__ __forceinline__ void load(uint32_t tile, char* to, CUtensorMap const* map, Operand const& tensor,
                                       Block const& block) {
    empty[tile % Stages].wait((tile / Stages + 1) % 2);
    full[tile % Stages].arrive_and_expect_tx(Tile::kBytes);
#pragma unroll
    for (int panel = 0; panel < Tile::kCount; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(map, reinterpret_cast<uint64_t*>(&full[tile % Stages]),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to + panel * Tile::kPanelBytes,
                                   panel * Tile::kPitch / 2, block.start(tile), tensor.stride[1] ? block.head : 0,
                                   tensor.stride[0] ? block.batch : 0);
    }
  }
};

// wgmma's descriptor of a matrix in a tile. A transposed one spans panels, which are `across` bytes apart.
template <class Tile>
__device__ __forceinline__ uint64_t matrix_descriptor(char const* start, int across = 16) {
  constexpr uint64_t kSwizzle = Tile::kPitch == 128 ? 1 : Tile::kPitch == 64 ? 2 : 3, kEightRows = 8 * Tile::kPitch;
  uint32_t const address = __cvta_generic_to_shared(start);
  return kSwizzle << 62 | kEightRows / 16 << 32 | uint32_t(across / 16 << 16 | (address & 0x3ffff) / 16);
}

// bf16x3 takes the products low by high, high by low, and high by high.
template <int Parts>
__device__ __forceinline__ int left_part(int product) { return Parts == 2 && product == 0; }
__device__ __forceinline__ int right_part(int product) { return product == 1; }

// One thread loads all of a block's tiles. Values are needed one tile later than their keys.
template <class Config, class Ring>
__device__ __forceinline__ void stream_tiles(TmaAttentionParams<Config> const& given,
                                             AttentionBlock<Config> const& block, AttentionTiles<Config> tiles,
                                             Ring& keys, Ring& values) {
  using K = typename AttentionTiles<Config>::K;
  using V = typename AttentionTiles<Config>::V;
#pragma unroll 1
  for (int tile = 0; tile <= block.tiles; ++tile) {
    uint32_t const before = tile - 1;
    if (tile < block.tiles) keys.template load<K>(tile, tiles.k(tile % Config::kStages), &given.k, given.p.k, block);
    if (tile > 0) values.template load<V>(before, tiles.v(before % Config::kStages), &given.v, given.p.v, block);
  }
}

template <class Config>
struct TmaAttentionLauncher : AttentionLauncher<Config> {
  using Tiles = AttentionTiles<Config>;

  template <class Tile>
  static bool encode(CUtensorMap& map, Operand const& tensor, int length, AttentionParams<Config> const& p) {
    cuuint64_t extents[] = {cuuint64_t(Tiles::row_bytes(length) / 2), cuuint64_t(p.keys), cuuint64_t(p.heads),
                            cuuint64_t(p.batches)};
    cuuint64_t strides[3];
    for (int i = 0; i < 3; ++i) {
      int64_t const stride = tensor.stride[2 - i];
      strides[i] = stride ? 2 * stride : strides[i - 1] * extents[i];
      if (!stride) extents[i + 1] = 1;
    }
    cuuint32_t const box[] = {Tile::kPitch / 2, Config::kKeys, 1, 1}, ones[] = {1, 1, 1, 1};
    auto const swizzle = Tile::kPitch == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : Tile::kPitch == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                              : CU_TENSOR_MAP_SWIZZLE_32B;
    return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                               &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, extents, strides, box, ones,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  // In shared memory, the kernel has `BarrierBytes` after its tiles.
  template <int BarrierBytes>
  static int start(void (*kernel)(TmaAttentionParams<Config>), int threads, Call const& call) {
    constexpr int kSharedBytes = Tiles::kBytes + BarrierBytes;
    static_assert(kSharedBytes <= Config::kSharedBytes, "the legality rules undercount shared memory");
    // This comes first, because it gives a new thread the context that encoding a tensor map needs.
    if (int const status = allow_shared_memory<Config>(reinterpret_cast<void const*>(kernel), kSharedBytes))
      return status;
    TmaAttentionParams<Config> given{{}, {}, AttentionParams<Config>::of(call)};
    auto const& p = given.p;
    if (!encode<typename Tiles::K>(given.k, p.k, p.depth, p) || !encode<typename Tiles::V>(given.v, p.v, p.width, p))
      return cudaErrorInvalidValue;
    return TmaAttentionLauncher::run(kernel, given, p, threads, kSharedBytes, call.stream);
  }
};

}  // namespace ucutlass
