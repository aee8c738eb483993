// Expands quantised weights to the type of A, for a GEMM that cannot do so in its registers.
#pragma once

#include "block_scales.cuh"

namespace ucutlass {

struct ExpandCodesParams {
  Operand wide, codes, tables[3];
  int64_t count;
  int rows, k, group, across;
};

// A table that the operand does not have is void, and reads as `otherwise`.
template <class Element>
__device__ __forceinline__ float entry_of(Operand const& table, int64_t batch, int64_t row, int group, float otherwise) {
  if constexpr (std::is_void_v<Element>) {
    return otherwise;
  } else {
    int64_t const at = batch * table.stride[0] + row * table.stride[1] + group * table.stride[2];
    return Element::decode(table.as<typename Element::Bits>()[at]);
  }
}

template <class Config>
__device__ __forceinline__ float code_of(uint32_t const* words, int i) {
  constexpr int kBits = Config::kBits;
  uint32_t const leading = words[i * kBits / 32] << (32 - kBits - i * kBits % 32);
  if constexpr (std::is_same_v<typename Config::Code, E4M3>) return E4M3::decode(leading >> 24);
  if constexpr (std::is_same_v<typename Config::Code, Whole<int8_t>>) return int(leading) >> (32 - kBits);
  return leading >> (32 - kBits);
}

// A thread expands eight values, which lie in one group. The rounding is that of dequantize.cuh.
template <class Config>
__global__ void __launch_bounds__(kPreparingThreads) expand_codes(__grid_constant__ ExpandCodesParams const p) {
  using Table = typename Config::Table;
  using Wide = typename Config::Wide;
  wait_for_earlier_grids();
  int64_t const index = int64_t(blockIdx.x) * kPreparingThreads + threadIdx.x;
  if (index >= p.count) return;
  int64_t const line = index / p.across, batch = line / p.rows, row = line % p.rows;
  int const first = index % p.across * 8, group = min(first, p.k - 1) / p.group;
  uint32_t words[Config::kBits / 4];
  load_some<sizeof words>(
      words, p.codes.as<uint8_t>() + batch * p.codes.stride[0] + row * p.codes.stride[1] + first / 8 * Config::kBits * p.codes.stride[2],
      p.codes.stride[2], min(p.k - first, 8) * Config::kBits / 8);
  float const scale = entry_of<typename Config::Scale>(p.tables[0], batch, row, group, 1.f);
  float const zero = entry_of<typename Config::Zero>(p.tables[1], batch, row, group, Config::kZero);
  float const offset = entry_of<typename Config::Offset>(p.tables[2], batch, row, group, 0.f);
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float value = code_of<Config>(words, i) - zero;
    if constexpr (!std::is_void_v<typename Config::Zero>) value = Table::decode(Table::encode(value));
    values[i] = first + i < p.k ? value * scale + offset : 0.f;
  }

  uint16_t* const to = p.wide.as<uint16_t>() + batch * p.wide.stride[0] + row * p.wide.stride[1];
  if constexpr (std::is_same_v<Wide, F32>) {
    store_split(to, first, values);
  } else {
    Packed<Wide, 8> packed{};
#pragma unroll
    for (int i = 0; i < 8; ++i) packed.put(i, Wide::encode(values[i]));
    if (first + 8 <= p.k) return packed.store(to + first);
#pragma unroll
    for (int i = 0; i < 7; ++i) {
      if (first + i < p.k) to[first + i] = packed.get(i);
    }
  }
}

// tensors: the result in aligned rows, the codes, and those of the scale, the zero and the offset that there are,
// each as [batch, rows, elements]. sizes: the batch, the rows, K, and the elements of a group.
template <class Config>
struct ExpandCodes {
  static int64_t workspace(Call const&) { return 0; }

  static int launch(Call const& call) {
    int64_t const* n = call.sizes;
    int const across = std::is_same_v<typename Config::Wide, F32> ? 2 * blocks_for(n[2], kSplitBlock) : blocks_for(n[2], 8);
    ExpandCodesParams p{call.tensors[0], call.tensors[1], {}, n[0] * n[1] * across, int(n[1]), int(n[2]), int(n[3]), across};
    Operand const* table = call.tensors + 2;
    if (!std::is_void_v<typename Config::Scale>) p.tables[0] = *table++;
    if (!std::is_void_v<typename Config::Zero>) p.tables[1] = *table++;
    if (!std::is_void_v<typename Config::Offset>) p.tables[2] = *table++;
    return launch_for_each(expand_codes<Config>, p, call.stream);
  }
};

}  // namespace ucutlass
