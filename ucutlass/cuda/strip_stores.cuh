// Where the values of an epilogue on strips go: into results, or into partial results of reductions.
#pragma once

#include "strip_values.cuh"

namespace ucutlass {

template <class Bits>
__device__ __forceinline__ Bits* line_of(Matrices tensor, Place place, int row) {
  __builtin_assume(__isGlobal(tensor.data));
  return static_cast<Bits*>(tensor.data) + place.batch * tensor.batch + row * tensor.row;
}

// Word n of lane q changes places with word q of lane n, among four neighbouring lanes.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int step = 1; step < 4; step *= 2) {
    bool const is_later = threadIdx.x & step;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & step) continue;
      uint32_t const other = __shfl_xor_sync(~0u, is_later ? words[low] : words[low + step], step);
      words[low] = is_later ? other : words[low];
      words[low + step] = is_later ? words[low + step] : other;
    }
  }
}

// The values of windows of two, placed as the sums of a product of half the width are.
template <int Span>
__device__ __forceinline__ auto side_by_side(Values<float, Span, 2> const& x) {
  Values<float, Span / 2, 1> result;
  int const lane = threadIdx.x % 4;
  bool const is_odd = lane % 2, is_later = lane / 2;
#pragma unroll
  for (int i = 0; i < result.kCount; i += 2) {
    float const early = x.slots[i / 4 * 4 + i / 2 % 2], late = x.slots[i / 4 * 4 + i / 2 % 2 + 2];
    float const one = __shfl_sync(~0u, is_odd ? late : early, 2 * is_odd + is_later, 4);
    float const other = __shfl_sync(~0u, is_odd ? early : late, 2 * is_odd + !is_later, 4);
    result.slots[i] = is_later ? other : one;
    result.slots[i + 1] = is_later ? one : other;
  }
  return result;
}

// kSplit is the layout of an operand of bf16x3. With kHeads, each `head` columns have a matrix of their own.
enum class Arrangement { kRows, kSplit, kHeads };

template <class Element, Arrangement How>
struct Stored {
  using Bits = typename Element::Bits;
  static constexpr bool kHeads = How == Arrangement::kHeads;
  Matrices tensor;
  int head;

  __device__ __forceinline__ Bits* address(Place place, int row, int column) const {
    return line_of<Bits>(tensor, place, row) +
           (kHeads ? unsigned(column) / head * tensor.column + unsigned(column) % head : column);
  }

  // Runs of Count columns, where `position(run)` gives the row and the first column of each.
  template <int Span, int Count, int Runs, class Position>
  __device__ __forceinline__ void put(Columns<Span> span, Packed<Element, Count> (&runs)[Runs],
                                      Position position) const {
    Place const place = span.place;
    int64_t const strides = tensor.batch | tensor.row | (kHeads ? tensor.column | head : 0);
    bool const is_aligned = strides % Count == 0 && runs[0].is_aligned(static_cast<Bits*>(tensor.data));
    if (is_aligned && span.at + Span <= place.columns - place.column) {
#pragma unroll
      for (int r = 0; r < Runs; ++r) {
        int2 const at = position(r);
        if (place.has(at.x)) runs[r].store(address(place, at.x, at.y));
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < Runs; ++r) {
      int2 const at = position(r);
      int const end = place.has(at.x) ? min(at.y + Count, place.columns) : 0;
      auto& words = runs[r].words;
#pragma unroll 1
      for (int column = at.y; column < end; ++column) {
        *address(place, at.x, column) = Bits(words[0]);
#pragma unroll
        for (int w = 0; w < runs[r].kWords; ++w)
          words[w] = __funnelshift_rc(words[w], words[(w + 1) % runs[r].kWords], 8 * sizeof(Bits));
      }
    }
  }

  template <int Span>
  __device__ __forceinline__ void operator()(Columns<Span> span, Values<float, Span, 1> const& x) const {
    Packed<Element, 2> pairs[Span / 4] = {};
#pragma unroll
    for (int i = 0; i < Span / 2; ++i) pairs[i / 2].put(i % 2, Element::encode(x[i]));
    if constexpr (How == Arrangement::kSplit) {
#pragma unroll
      for (int i = 0; i < Span / 2; i += 2) {
        int const column = span.column(i), columns = span.place.columns;
        if (!span.place.has(span.row(i)) || (column & -kSplitBlock) >= columns) continue;
        float const pair[] = {column < columns ? x[i] : 0.f, column + 1 < columns ? x[i + 1] : 0.f};
        store_split(line_of<uint16_t>(tensor, span.place, span.row(i)), column, pair);
      }
    } else if constexpr (sizeof(Bits) == 2 && Span % 16 == 0) {
      // A lane gathers eight neighbours of one row, so that every store fills whole sectors.
      Packed<Element, 8> runs[Span / 16];
#pragma unroll
      for (int r = 0; r < Span / 16; ++r) {
#pragma unroll
        for (int w = 0; w < 4; ++w) runs[r].words[w] = pairs[4 * r + w].words[0];
        transpose_in_quad(runs[r].words);
      }
      int const lane = threadIdx.x % 4, column = span.place.column + span.at + lane / 2 * 8;
      put(span, runs, [&](int r) { return int2{span.place.row_of(lane % 2), column + 16 * r}; });
    } else {
      put(span, pairs, [&](int r) { return int2{span.row(2 * r), span.column(2 * r)}; });
    }
  }

  template <int Span, int Width>
  __device__ __forceinline__ void operator()(Columns<Span> span, Values<float, Span, Width> const& x) const {
    if constexpr (Width == 2 && Span % 16 == 0) {
      Place halved = span.place;
      halved.column /= 2, halved.columns /= 2;
      (*this)(Columns<Span / 2>{halved, span.at / 2}, side_by_side(x));
    } else {
#pragma unroll
      for (int s = 0; s < x.kCount; ++s) {
        int const row = span.place.row_of(x.half(s)), offset = x.offset(span.at, s);
        if (threadIdx.x % x.kLanes == 0 && span.place.has(row) && offset < x.left(span.place))
          *address(span.place, row, x.first(span.place) + offset) = Element::encode(x.slots[s]);
      }
    }
  }
};

// One partial result for each row of a strip. A map kernel finishes them, so no atomics are needed and every
// run gives the same bits.
template <class State, int StripColumns>
struct RowReduction {
  State states[2];

  template <int Span, int Width>
  __device__ __forceinline__ void add(Columns<Span> span, Values<float, Span, Width> const& x) {
    int const left = threadIdx.x % x.kLanes ? 0 : x.left(span.place);
#pragma unroll
    for (int s = 0; s < x.kCount; ++s) {
      if (x.offset(span.at, s) < left) states[x.half(s)].add(x.slots[s]);
    }
  }

  __device__ __forceinline__ void merge() { merge_lanes<4, 1>(states[0]), merge_lanes<4, 1>(states[1]); }

  // `read` takes a partial result from the closed state.
  template <class Read>
  __device__ __forceinline__ void store(Place place, Matrices tensor, Read read) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (threadIdx.x % 4 == 0 && place.has(place.row_of(half)))
        line_of<float>(tensor, place, place.row_of(half))[place.column / StripColumns] = read(states[half].closed());
    }
  }
};

// One partial result for each column of a span. Eight lanes have states of the same columns. At each step, two
// of them trade halves of theirs and merge, so that few states stay in registers, and all lanes store.
template <class State, int Span>
struct ColumnReduction {
  static constexpr int kCount = Span / 4, kKept = kCount > 8 ? kCount / 8 : 1;
  State states[kCount];

  __device__ __forceinline__ ColumnReduction(Columns<Span> span, Values<float, Span, 1> const& x) {
#pragma unroll
    for (int i = 0; i < Span / 2; ++i) {
      if (span.place.has(span.row(i))) states[i / 4 * 2 + i % 2].add(x[i]);
    }
    trade<kCount, 4>();
  }

  template <int Count, int Step>
  __device__ __forceinline__ void trade() {
    if constexpr (Count == 1 || Step == 32) {
      merge_lanes<32 / Step, Step>(states[0]);
    } else {
      bool const is_later = threadIdx.x & Step;
#pragma unroll
      for (int s = 0; s < Count / 2; ++s) {
        State const even = states[2 * s], odd = states[2 * s + 1];
        State const other = from_lane(is_later ? State(even) : State(odd), threadIdx.x % 32 ^ Step);
        states[s] = is_later ? State(other) : State(even);
        states[s].merge(is_later ? State(odd) : State(other));
      }
      trade<Count / 2, 2 * Step>();
    }
  }

  template <class Read>
  __device__ __forceinline__ void store(Columns<Span> span, Matrices tensor, Read read) const {
    float* const line = line_of<float>(tensor, span.place, span.place.row / kStripRows);
#pragma unroll
    for (int s = 0; s < kKept; ++s) {
      int const own = 8 * s + threadIdx.x % 32 / 4, column = span.column(0) + own / 2 * 8 + own % 2;
      if (own < kCount && column < span.place.columns) line[column] = read(states[s].closed());
    }
  }
};

}  // namespace ucutlass
