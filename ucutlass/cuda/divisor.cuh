// Division by multiplying, for dividends without the top bit.
#pragma once

#include <cstdint>

namespace ucutlass {

template <class Unsigned>
struct Divisor {
  Unsigned value, magic;
  int shift;

  static Divisor of(Unsigned value) {
    int shift = 0;
    while (Unsigned(1) << shift < value) ++shift;
    unsigned __int128 const excess = (Unsigned(1) << shift) - value;
    return {value, Unsigned((excess << 8 * sizeof(Unsigned)) / value + 1), shift};
  }

  // Leaves the quotient in `rest`.
  __device__ __forceinline__ Unsigned take(Unsigned& rest) const {
    Unsigned const whole = rest;
    if constexpr (sizeof(Unsigned) == 8) {
      rest = (__umul64hi(whole, magic) + whole) >> shift;
    } else {
      rest = (__umulhi(whole, magic) + whole) >> shift;
    }
    return whole - rest * value;
  }
};

}  // namespace ucutlass
