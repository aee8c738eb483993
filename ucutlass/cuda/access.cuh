// How the memory-bound kernels read and write: a vector at a time, along one inner axis.
//
// A vector that is whole and aligned moves in one access, and any other by elements. So a kernel is right at
// every size and address, and fastest at those that it was chosen for.
#pragma once

#include "call.cuh"
#include "divisor.cuh"
#include "elements.cuh"

namespace ucutlass {

// A vector's first element. Bit i of `mask` is set if element i exists.
template <int Rank>
struct Place {
  int64_t index[Rank];
  int64_t position;  // along the reduced axes, taken as one
  unsigned mask;

  __device__ __forceinline__ bool has(int i) const { return mask >> i & 1; }
};

// The elements of the vector at `first` that lie in [begin, end).
template <int Width>
__device__ __forceinline__ unsigned mask_of(int64_t first, int64_t begin, int64_t end) {
  int const from = min(max(begin - first, int64_t(0)), int64_t(Width));
  int const to = min(max(end - first, int64_t(0)), int64_t(Width));
  return ~(~0u << to) & ~0u << from;
}

template <class Config>
struct Tensors {
  void* data[Config::kTensors];
  int64_t stride[Config::kTensors][Config::kStrides];
  int64_t size[Config::kRank];
  int64_t extent[Config::kExtents + 1];  // of the subscripted axes; C++ has no empty array
  float scalars[Config::kScalars + 1];

  void fill(Call const& call) {
    for (int t = 0; t < Config::kTensors; ++t) {
      data[t] = call.tensors[t].data;
      for (int axis = 0; axis < Config::kStrides; ++axis) stride[t][axis] = call.tensors[t].stride[axis];
    }
    for (int axis = 0; axis < Config::kRank; ++axis) size[axis] = call.sizes[axis];
    for (int i = 0; i < Config::kExtents; ++i) extent[i] = call.sizes[Config::kRank + i];
    for (int i = 0; i < Config::kScalars; ++i) scalars[i] = call.scalars[i];
  }
};

// How a tensor runs along the inner axis. One that is turned is strided, and contiguous from row to row.
enum Inner { kBroadcast, kContiguous, kStrided, kTurned, kSplit };

// Tensor number Index. Bit a of Axes is set if it varies along axis a.
template <class Config, int Index, class Element, unsigned Axes, Inner Along>
struct Access {
  using Bits = typename Element::Bits;
  using At = Place<Config::kRank>;
  static constexpr int kIndex = Index;

  // The start of the line, along the inner axis, that holds `at`.
  static __device__ __forceinline__ Bits* line(Tensors<Config> const& tensors, At const& at) {
    Bits* pointer = static_cast<Bits*>(tensors.data[Index]);
#pragma unroll
    for (int axis = 0; axis < Config::kRank; ++axis) {
      if (axis != Config::kInner && Axes >> axis & 1) pointer += at.index[axis] * tensors.stride[Index][axis];
    }
    return pointer;
  }

  static __device__ __forceinline__ int64_t step(Tensors<Config> const& tensors) {
    return Along == kStrided || Along == kTurned ? tensors.stride[Index][Config::kInner] : Along != kBroadcast;
  }

  // The elements by which the line starts past an aligned run of Width.
  template <int Width = Config::kVector>
  static __device__ __forceinline__ int skew(Tensors<Config> const& tensors, At const& at) {
    return reinterpret_cast<uintptr_t>(line(tensors, at)) / sizeof(Bits) % Width;
  }
};

// Bit p of Passes is set if pass p reads it. One that is Held stays in registers after its first pass.
template <class Config, int Index, class Element, unsigned Axes, Inner Along, unsigned Passes = 1,
          bool Held = false>
struct Input : Access<Config, Index, Element, Axes, Along> {
  static constexpr int kWidth = Along == kBroadcast ? 1 : Config::kVector;
  static constexpr unsigned kPasses = Passes;
  static constexpr bool kHeld = Held;
  Packed<Element, kWidth> values;

  __device__ __forceinline__ auto operator[](int i) const { return Element::decode(values.get(i % kWidth)); }

  // Only a subscript needs what is known of the row.
  template <class... Known>
  __device__ __forceinline__ void load(Tensors<Config> const& tensors, Place<Config::kRank> const& at,
                                       Known const&...) {
    int64_t const step = this->step(tensors);
    auto const* from = this->line(tensors, at) + at.index[Config::kInner] * step;
    if (Along == kContiguous && kWidth > 1 && at.mask == ~(~0u << kWidth) && values.is_aligned(from)) {
      return values.template load<!Config::kUpdates>(from);
    }
    values = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (Along == kBroadcast ? at.mask != 0 : at.has(i)) values.put(i, from[i * step]);
    }
  }

  // One vector from each of Count neighbouring rows, into `of(0)`, `of(1)` and so on. A tensor that is turned
  // is read down those rows, and turned in registers.
  template <int Count, class Of>
  static __device__ __forceinline__ void load_rows(Tensors<Config> const& tensors,
                                                   Place<Config::kRank> const (&at)[Count], Of of) {
    if constexpr (Along == kTurned) {
      int64_t const step = Input::step(tensors);
      auto const* from = Input::line(tensors, at[0]) + at[0].index[Config::kInner] * step;
      Packed<Element, Count> columns[kWidth] = {};
      if (at[Count - 1].mask && tensors.stride[Index][Config::kKept - 1] == 1 && step % Count == 0 &&
          columns->is_aligned(from)) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (at[0].has(i)) columns[i].template load<!Config::kUpdates>(from + i * step);
        }
#pragma unroll
        for (int j = 0; j < Count; ++j) {
          of(j).values = {};
#pragma unroll
          for (int i = 0; i < kWidth; ++i) of(j).values.put(i, columns[i].get(j));
        }
        return;
      }
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) of(j).load(tensors, at[j]);
  }
};

// Of the threads that hold one value of a broadcast result, the first stores it.
template <class Config, int Index, class Element, unsigned Axes, Inner Along>
struct Output : Access<Config, Index, Element, Axes, Along> {
  static constexpr int kWidth = Config::kVector;
  decltype(Element::decode(0)) values[kWidth] = {};

  template <class... Known>
  __device__ __forceinline__ void store(Tensors<Config> const& tensors, Place<Config::kRank> const& at,
                                        Known const&...) {
#pragma unroll
    for (int axis = 0; axis < Config::kRank; ++axis) {
      if (axis != Config::kInner && !(Axes >> axis & 1) && at.index[axis]) return;
    }
    int64_t const step = this->step(tensors), first = at.index[Config::kInner];
    auto* line = this->line(tensors, at);
    if constexpr (Along == kSplit) {
      store_parts(line, first, tensors.size[Config::kInner], at);
    } else {
      Packed<Element, kWidth> packed{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) packed.put(i, Element::encode(values[i]));
      auto* to = line + first * step;
      if (Along == kContiguous && at.mask == ~(~0u << kWidth) && packed.is_aligned(to))
        return packed.store(to);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (at.has(i) && (Along != kBroadcast || first + i == 0)) to[i * step] = packed.get(i);
      }
    }
  }

  __device__ __forceinline__ void store_parts(uint16_t* line, int64_t first, int64_t columns,
                                              Place<Config::kRank> const& at) {
    if (!at.mask) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = at.has(i) ? values[i] : 0.f;
    store_split(line, first, values);
    float const zeros[kWidth] = {};
#pragma unroll 1
    for (first += kWidth; first >= columns && first % kSplitBlock; first += kWidth)
      store_split(line, first, zeros);
  }
};

}  // namespace ucutlass
