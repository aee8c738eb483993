// Block-scaled operands: their formats, a kernel that packs their scales for the tensor cores, and one that
// expands them to bf16 for tensor cores that take no scales.
#pragma once

#include "dequantize.cuh"
#include "launch.cuh"

namespace ucutlass {

// A byte of codes holds kPacked values, and kGroupBytes of them share a scale. A scale has the bits kScaleMask,
// and the PTX manual requires the others to be zero.
struct Mxfp8 {
  static constexpr int kPacked = 1, kGroupBytes = 32, kScaleMask = 255;

  static __device__ __forceinline__ float scale(uint8_t bits) { return E8M0::decode(bits); }
  static __device__ __forceinline__ float value(uint32_t const* codes, int i) {
    return E4M3::decode(codes[i / 4] >> i % 4 * 8);
  }
};

struct Nvfp4 {
  static constexpr int kPacked = 2, kGroupBytes = 8, kScaleMask = 127;

  static __device__ __forceinline__ float scale(uint8_t bits) { return E4M3::decode(bits & kScaleMask); }
  // The exponent and the mantissa, put in a float's place, are off by 2^126.
  static __device__ __forceinline__ float value(uint32_t const* codes, int i) {
    uint32_t const bits = codes[i / 8] >> i % 8 * 4;
    return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f;
  }
};

constexpr int kPreparingThreads = 256;

// Loads the first `count` of some bytes that lie `step` apart. The others read as zeros.
template <int Bytes>
__device__ __forceinline__ void load_some(uint32_t (&words)[Bytes / 4], uint8_t const* from, int64_t step,
                                          int count) {
  if (count >= Bytes && step == 1 && reinterpret_cast<uintptr_t>(from) % Bytes == 0)
    return load_bytes<Bytes, true>(words, from);
#pragma unroll
  for (int i = 0; i < Bytes; ++i) {
    if (i % 4 == 0) words[i / 4] = 0;
    if (i < count) words[i / 4] |= uint32_t(from[i * step]) << i % 4 * 8;
  }
}

// Packed scales are [batch][tile of rows][word along K][place]. A word holds four neighbouring scales of one
// row. Four runs of rows are interleaved, so 16 bytes hold the words of rows that lie a run apart. Zeros fill
// the places and the words that have no scale.
//
// A GEMM's packed scales of A and of B are its last tensors. `counts` are those of its stores and loads.
inline Operand const* packed_scales(Call const& call, int64_t const* counts) {
  return call.tensors + counts[0] + 2 + counts[1];
}

struct PackScalesParams {
  Operand packed, scales;
  int64_t count;
  int tiles, words, places, rows, groups, height, run;
};

// A thread moves one word of four rows. Eight neighbours read a sector of each, and four write two sectors.
template <class Format, int Across>
__global__ void __launch_bounds__(kPreparingThreads) pack_scales(__grid_constant__ PackScalesParams const p) {
  wait_for_earlier_grids();
  int64_t rest = int64_t(blockIdx.x) * kPreparingThreads + threadIdx.x;
  if (rest >= p.count) return;
  auto const take = [&](int64_t size) {
    int const digit = rest % size;
    rest /= size;
    return digit;
  };
  int word = take(Across);
  int const quad = take(p.places / 4);
  word += take(blocks_for(p.words, Across)) * Across;
  int const tile = take(p.tiles);
  if (word >= p.words) return;
  int64_t const* stride = p.scales.stride;
  uint32_t words[4][1];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int const within = (quad / p.run * 4 + i) * p.run + quad % p.run, row = tile * p.height + within;
    uint8_t const* from = p.scales.as<uint8_t>() + rest * stride[0] + row * stride[1] + 4 * word * stride[2];
    load_some<4>(words[i], from, stride[2], within < p.height && row < p.rows ? p.groups - 4 * word : 0);
    words[i][0] &= Format::kScaleMask * 0x01010101u;
  }
  int64_t const line = (rest * p.tiles + tile) * p.words + word;
  store_bytes<16>(p.packed.as<uint32_t>() + line * p.places + 4 * quad, words[0]);
}

template <class Params>
int launch_for_each(void (*kernel)(Params), Params const& params, cudaStream_t stream) {
  int64_t const blocks = blocks_for(params.count, kPreparingThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  return ucutlass::launch(kernel, blocks, kPreparingThreads, 0, stream, 1, params);
}

// tensors: the packed scales, and the scales as [batch, rows, groups].
// sizes: the four extents of the first, the rows and the groups, and the rows of a tile and of a run.
template <class Format, int Across = 8>
struct PackScales {
  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    int64_t const* n = call.sizes;
    int64_t const count = n[0] * n[1] * blocks_for(n[2], Across) * Across * (n[3] / 4);
    PackScalesParams const p{call.tensors[0], call.tensors[1], count,     int(n[1]), int(n[2]),
                             int(n[3]),       int(n[4]),       int(n[5]), int(n[6]), int(n[7])};
    return launch_for_each(pack_scales<Format, Across>, p, call.stream);
  }
};

struct ExpandBlocksParams {
  Operand wide, codes, scales;
  int64_t count;
  int rows, k;
};

// A thread expands eight values. A product has at most six significant bits, so bf16 holds it.
template <class Format>
__global__ void __launch_bounds__(kPreparingThreads) expand_blocks(__grid_constant__ ExpandBlocksParams const p) {
  wait_for_earlier_grids();
  int64_t const index = int64_t(blockIdx.x) * kPreparingThreads + threadIdx.x, across = blocks_for(p.k, 8);
  if (index >= p.count) return;
  int64_t const line = index / across, batch = line / p.rows, row = line % p.rows;
  int const first = index % across * 8, byte = first / Format::kPacked;
  auto const offset = [&](Operand const& tensor, int column) {
    return batch * tensor.stride[0] + row * tensor.stride[1] + column * tensor.stride[2];
  };
  uint32_t codes[2 / Format::kPacked], pairs[4];
  load_some<sizeof codes>(codes, p.codes.as<uint8_t>() + offset(p.codes, byte), p.codes.stride[2],
                          (p.k - first) / Format::kPacked);
  float const scale = Format::scale(p.scales.as<uint8_t>()[offset(p.scales, byte / Format::kGroupBytes)]);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = round_pair<BF16>(Format::value(codes, 2 * i) * scale, Format::value(codes, 2 * i + 1) * scale);
  uint16_t* const to = p.wide.as<uint16_t>() + offset(p.wide, first);
  if (first + 8 <= p.k) return store_bytes<16>(to, pairs);
#pragma unroll
  for (int i = 0; i < 7; ++i) {
    if (first + i < p.k) to[i] = pairs[i / 2] >> i % 2 * 16;
  }
}

// tensors: the result in aligned rows, the codes and the scales, each as [batch, rows, elements].
// sizes: the extents of the result.
template <class Format>
struct ExpandBlocks {
  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    int64_t const* n = call.sizes;
    ExpandBlocksParams const p{call.tensors[0], call.tensors[1], call.tensors[2], n[0] * n[1] * blocks_for(n[2], 8),
                               int(n[1]),       int(n[2])};
    return launch_for_each(expand_blocks<Format>, p, call.stream);
  }
};

}  // namespace ucutlass
