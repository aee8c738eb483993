// The dot product of a tensor core whose operands have a scale for each 16 or 32 elements of K.
//
// It is the sum of tensor_cores.cpp, with the scales' exponents added to those of the terms. A term is one
// product, or for packed 4-bit operands the exact sum of 16. The parameters are those of Xie et al.,
// "MMA-Sim: Bit-Accurate Reference Model of Tensor Cores and Matrix Cores".
#include <cmath>

#include "tensor_cores.h"

namespace emulator {
namespace {

// The values of one row or column with their scales applied, and the exponent that each brings to its term.
struct Line {
  f64 values[2 * kMostDepth];
  s32 exponents[2 * kMostDepth];
};

s32 exponent_of(f64 value, s32 subnormal) {
  s32 biased = bits_as<u64>(value) >> 52 & 0x7ff;
  return biased == 0 || biased == 0x7ff ? kZeroExponent : std::max(biased - 1023, subnormal);
}

f64 power_of_two(s32 exponent) { return bits_as<f64>(u64(exponent + 1023) << 52); }

std::vector<Line> scaled_lines(const Factor& factor, const Scales& scales) {
  u32 depth = depth_of(factor.element);
  std::vector<Line> lines(factor.extent);
  for (u32 at = 0; at < factor.extent; ++at)
    for (u32 k = 0; k < depth; ++k) {
      u8 bits = scales.words[at] >> 8 * (k * scales.count / depth);
      f64 scale = !scales.are_powers ? get_e4m3(bits & 0x7f)
                  : bits == 0xff     ? NAN
                                     : power_of_two(bits - 127);
      f32 value = factor.values[k * factor.extent + at];
      lines[at].values[k] = scale * value;
      lines[at].exponents[k] = exponent_of(scale, scales.are_powers ? -127 : -6);
      if (factor.element != Element::e2m1)
        lines[at].exponents[k] += exponent_of(value, subnormal_exponent(factor.element));
    }
  return lines;
}

template <u32 kTerms, u32 kProducts> f32 scaled_sum(const Line& a, const Line& b, f32 c, s32 kept_bits) {
  f64 terms[kTerms] = {}, exact = c;
  s32 largest = std::max(exponent_of(c, -126), -133);
  for (u32 term = 0; term < kTerms; ++term) {
    for (u32 k = term * kProducts; k < (term + 1) * kProducts; ++k) terms[term] += a.values[k] * b.values[k];
    if (terms[term])
      largest = std::max(largest, a.exponents[term * kProducts] + b.exponents[term * kProducts]);
    exact += terms[term];
  }
  if (!std::isfinite(exact)) return exact == exact ? f32(exact) : get_f32(0x7fffffff);
  f64 scale = power_of_two(kept_bits - largest);
  s64 units = s64(c * scale);
  for (f64 term : terms) units += s64(term * scale);
  f64 sum = units * power_of_two(largest - kept_bits);
  return std::fabs(sum) >= 0x1p128 ? std::copysign(INFINITY, sum) : round_to_f32(rz, sum);
}

}  // namespace

void multiply_add_scaled(const Factor& a, const Scales& a_scales, const Factor& b, const Scales& b_scales,
                         f32* d) {
  session->multiply_adds += a.extent * b.extent * depth_of(a.element);
  std::vector<Line> rows = scaled_lines(a, a_scales), columns = scaled_lines(b, b_scales);
  for (const Line& row : rows)
    for (const Line& column : columns) {
      *d = a.element == Element::e2m1 ? scaled_sum<4, 16>(row, column, *d, 35)
                                      : scaled_sum<32, 1>(row, column, *d, 25);
      ++d;
    }
}

}  // namespace emulator
