// What a map stage needs for values in f64: their element type, and the state of their sums.
#pragma once

#include "scalar.cuh"

namespace ucutlass {

struct F64 {
  using Bits = uint64_t;
  static __device__ __forceinline__ double decode(Bits bits) { return __longlong_as_double(bits); }
  static __device__ __forceinline__ Bits encode(double x) { return __double_as_longlong(x); }
};

__device__ __forceinline__ double max_nan(double a, double b) { return a > b || a != a ? a : b; }
__device__ __forceinline__ double min_nan(double a, double b) { return a < b || a != a ? a : b; }

// Like every state in reducers.cuh, it is made of 32-bit words.
struct SumF64 {
  int high = 0, low = 0;

  struct Closed {
    double value;
  };

  __device__ __forceinline__ Closed closed() const { return {__hiloint2double(high, low)}; }

  __device__ __forceinline__ void add(double x) {
    double const sum = __dadd_rn(closed().value, x);
    high = __double2hiint(sum);
    low = __double2loint(sum);
  }

  __device__ __forceinline__ void merge(SumF64 const& later) { add(later.closed().value); }
};

}  // namespace ucutlass
