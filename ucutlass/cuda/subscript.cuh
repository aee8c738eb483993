// Loads and stores through subscripts, for any kernel. An index that is out of range never touches memory.
#pragma once

#include "access.cuh"
#include "in_range.cuh"

namespace ucutlass {

// One index for each axis of a table. C++ has no empty array.
template <int Rank>
struct Subscript {
  int64_t index[Rank + 1];
};

// How the subscripts of a vector's elements relate, as far as the compiler knows. In kRising and kNear only one
// index changes. If a rising one grows by Width - 1 over a vector, it grows by 1 at each element.
enum Run { kSame, kRising, kNear, kAnywhere };

// The subscripted axes of a tensor. Bit k of Checked is set if it is an error for index k to be out of range.
// Otherwise such an element reads as 0, and is not stored.
//
// A vector's element i is at the subscript `locate(i)`, and `i * step` elements further along the tensor's
// other axes. Bit i of `mask` is set if it is wanted. Moving is the index that changes along the vector.
template <class Element, int Rank, unsigned Checked>
struct Table {
  using Bits = typename Element::Bits;
  Bits* data;
  int64_t const* size;
  int64_t const* stride;

  // Whether the element is wanted and in range, along all axes but the one `ignored`.
  __device__ __forceinline__ bool holds(bool wanted, Subscript<Rank> const& at, int ignored = -1) const {
    bool inside = wanted, is_legal = true;
#pragma unroll
    for (int k = 0; k < Rank; ++k) {
      bool const fits = k == ignored || uint64_t(at.index[k]) < uint64_t(size[k]);
      inside &= fits;
      is_legal &= fits || !(Checked >> k & 1);
    }
    if constexpr (Checked != 0) require_in_range(is_legal || !wanted);
    return inside;
  }

  __device__ __forceinline__ Bits* address(Subscript<Rank> const& at) const {
    Bits* pointer = data;
#pragma unroll
    for (int k = 0; k < Rank; ++k) pointer += at.index[k] * stride[k];
    return pointer;
  }

  __device__ __forceinline__ auto at(bool wanted, Subscript<Rank> const& place) const {
    return Element::decode(holds(wanted, place) ? *address(place) : Bits(0));
  }

  // Finds the elements that are wanted and in range. If they are evenly spaced, calls `line` with the address of
  // element 0, their spacing and their mask. Otherwise calls `single` with the number and address of each.
  template <int Width, Run Kind, int Moving, class Locate, class Line, class Single>
  __device__ __forceinline__ void visit(unsigned mask, int64_t step, Locate locate, Line line,
                                        Single single) const {
    Subscript<Rank> const first = locate(0);
    if constexpr (Kind == kSame || Width == 1) {
      line(address(first), step, holds(mask != 0, first) ? mask : 0);
    } else {
      if (Kind == kRising && locate(Width - 1).index[Moving] - first.index[Moving] == Width - 1) {
        unsigned const inside = mask & mask_of<Width>(first.index[Moving], 0, size[Moving]);
        if constexpr (Checked >> Moving & 1) require_in_range(inside == mask);
        return line(address(first), step + stride[Moving], holds(mask != 0, first, Moving) ? inside : 0);
      }
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        Subscript<Rank> const own = locate(i);
        if (holds(mask >> i & 1, own)) single(i, address(own) + i * step);
      }
    }
  }

  // Where all elements lie in one aligned vector of the table, as in a flip or a swap of neighbours, loads that
  // vector and picks them out of it.
  template <int Moving, bool ReadOnly, int Width, class Locate>
  __device__ __forceinline__ bool load_near(Packed<Element, Width>& values, Locate locate) const {
    Subscript<Rank> corner = locate(0);
    int64_t const base = corner.index[Moving] &= -int64_t(Width);
    uint64_t offsets[Width], farthest = 0;
#pragma unroll
    for (int i = 0; i < Width; ++i) farthest |= offsets[i] = locate(i).index[Moving] - base;
    bool const is_inside = base >= 0 && base <= size[Moving] - Width && holds(true, corner, Moving);
    if (!is_inside || farthest >= Width || stride[Moving] != 1 || !values.is_aligned(address(corner)))
      return false;
    Packed<Element, Width> window;
    window.template load<ReadOnly>(address(corner));
#pragma unroll
    for (int i = 0; i < Width; ++i) values.put(i, window.pick(int(offsets[i])));
    return true;
  }

  template <int Width, Run Kind, int Moving, bool ReadOnly, class Locate>
  __device__ __forceinline__ Packed<Element, Width> load(unsigned mask, int64_t step, Locate locate) const {
    Packed<Element, Width> values{};
    if constexpr (Kind == kNear && Width > 1) {
      if (mask == ~(~0u << Width) && load_near<Moving, ReadOnly>(values, locate)) return values;
    }
    auto const single = [&](int i, Bits const* from) { values.put(i, *from); };
    auto const line = [&](Bits const* from, int64_t spacing, unsigned inside) {
      if (Width > 1 && spacing == 1 && inside == ~(~0u << Width) && values.is_aligned(from))
        return values.template load<ReadOnly>(from);
      if (!inside) return;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        if (inside >> i & 1) single(i, from + i * spacing);
      }
    };
    visit<Width, Kind, Moving>(mask, step, locate, line, single);
    return values;
  }

  // With Adds, each element is added atomically, so several may have one subscript.
  template <Run Kind, int Moving, bool Adds, int Width, class Locate>
  __device__ __forceinline__ void store(Packed<Element, Width> const& values, unsigned mask, int64_t step,
                                        Locate locate) const {
    auto const single = [&](int i, Bits* to) {
      if constexpr (!Adds) {
        *to = values.get(i);
      } else if constexpr (std::is_same_v<Element, F32>) {
        atomicAdd(reinterpret_cast<float*>(to), Element::decode(values.get(i)));
      } else {
        using Word = std::conditional_t<sizeof(Bits) == 8, unsigned long long, unsigned>;
        atomicAdd(reinterpret_cast<Word*>(to), Word(values.get(i)));
      }
    };
    auto const line = [&](Bits* to, int64_t spacing, unsigned inside) {
      if (!Adds && spacing == 1 && inside == ~(~0u << Width) && values.is_aligned(to)) return values.store(to);
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        if (inside >> i & 1) single(i, to + i * spacing);
      }
    };
    visit<Width, Kind, Moving>(mask, step, locate, line, single);
  }
};

}  // namespace ucutlass
