// Which row of its tensor a GEMM reads for each row of A: the same one, or the one that an index picks.
#pragma once

#include <type_traits>

#include "call.cuh"
#include "in_range.cuh"

namespace ucutlass {

struct OwnRows {
  static constexpr bool kGathers = false;
  static OwnRows of(Call const&) { return {}; }
  __device__ __forceinline__ int operator()(int, int row) const { return row; }
};

// `Gather::row` works the row out from one element of the indices, which are [batch, M]. Gather also says where
// the call has those indices, the count of the table's rows, and the scalars.
template <class Gather>
struct GatheredRows {
  static constexpr bool kGathers = true;
  using Index = typename Gather::Index;
  typename Index::Bits const* indices;
  int64_t stride[2], count;
  float scalars[Gather::kScalars + 1];  // C++ has no empty array

  static GatheredRows of(Call const& call) {
    Operand const& tensor = call.tensors[Gather::kTensor];
    GatheredRows rows{tensor.as<typename Index::Bits>(), {tensor.stride[0], tensor.stride[1]}, call.sizes[Gather::kSize]};
    for (int i = 0; i < Gather::kScalars; ++i) rows.scalars[i] = call.scalars[Gather::kFirstScalar + i];
    return rows;
  }

  __device__ __forceinline__ int64_t operator()(int batch, int row) const {
    int64_t const picked = Gather::row(scalars, Index::decode(indices[batch * stride[0] + row * stride[1]]));
    require_in_range(uint64_t(picked) < uint64_t(count));
    return picked;
  }
};

template <class Config>
GatheredRows<typename Config::Gather> rows_of(int);
template <class Config>
OwnRows rows_of(...);

// A Config gathers if it has a struct Gather.
template <class Config>
using RowsOf = decltype(rows_of<Config>(0));

}  // namespace ucutlass
