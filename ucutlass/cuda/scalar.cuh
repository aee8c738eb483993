// What the op table's C++ is written with.
#pragma once

#include <cstdint>

namespace ucutlass {

// fmaxf and fminf drop a NaN; torch keeps it.
__device__ __forceinline__ float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float absolute(float x) { return fabsf(x); }

__device__ __forceinline__ int64_t max_nan(int64_t a, int64_t b) { return a > b ? a : b; }
__device__ __forceinline__ int64_t min_nan(int64_t a, int64_t b) { return a < b ? a : b; }
__device__ __forceinline__ int64_t absolute(int64_t x) { return x < 0 ? -x : x; }

// Within 2 ulp over the whole range, without the subroutine call of IEEE division.
__device__ __forceinline__ float divide(float a, float b) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float square_root(float x) {
  float result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The nearest value of a half type, as a float.
__device__ __forceinline__ float to_f16(float x) {
  asm("{ .reg .b16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half; }" : "+f"(x));
  return x;
}

__device__ __forceinline__ float to_bf16(float x) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.f));
  return __uint_as_float(pair);
}

// The nearest e4m3, as a float. As in torch, what is too large becomes the largest, 448. Adding a power of two
// whose last bit is worth one step of e4m3 makes the hardware round.
__device__ __forceinline__ float to_e4m3(float x) {
  float const size = min_nan(fabsf(x), 448.f);
  float const power = __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
  return copysignf(__fsub_rn(__fadd_rn(size, power), power), x);
}

// The power of two that is nearest to the size, from 2^-127 on. A tie rounds up, and an overflow gives NaN.
__device__ __forceinline__ float to_e8m0(float x) {
  uint32_t const size = __float_as_uint(x) & 0x7fffffff, power = (size + 0x400000) & 0xff800000;
  return __uint_as_float(size <= 0x400000 ? 0x400000 : power >= 0x7f800000 ? 0x7fc00000 : power);
}

// A cast to an integer keeps the low bits. A float is truncated first. One that 32 bits cannot hold, or 64
// for i64 and u8, counts as the least integer, as on torch's CPU.
__device__ __forceinline__ int64_t to_i64(int64_t x) { return x; }
__device__ __forceinline__ int64_t to_i32(int64_t x) { return int32_t(x); }
__device__ __forceinline__ int64_t to_i64(float x) { return fabsf(x) < 0x1p63f ? __float2ll_rz(x) : INT64_MIN; }
__device__ __forceinline__ int64_t to_i32(float x) { return fabsf(x) < 0x1p31f ? __float2int_rz(x) : INT32_MIN; }

template <class Number>
__device__ __forceinline__ int64_t to_i16(Number x) { return int16_t(to_i32(x)); }

template <class Number>
__device__ __forceinline__ int64_t to_i8(Number x) { return int8_t(to_i32(x)); }

template <class Number>
__device__ __forceinline__ int64_t to_u8(Number x) { return uint8_t(to_i64(x)); }

// A run-time integer that came as two floats.
__device__ __forceinline__ int64_t whole_number(float high, float low) {
  return int64_t(int(high)) * (1 << 24) + int(low);
}

// As in torch, a count outside 0 to 63 shifts every bit out.
__device__ __forceinline__ int64_t shift_left(int64_t x, int64_t count) {
  return uint64_t(count) < 64 ? uint64_t(x) << count : 0;
}

__device__ __forceinline__ int64_t shift_right(int64_t x, int64_t count) {
  return x >> (uint64_t(count) < 64 ? count : 63);
}

struct RandomWords {
  uint32_t left, right;
};

// Philox2x32-10. The seed's upper half offsets the counter's.
__device__ __forceinline__ RandomWords philox(int64_t seed, int64_t counter) {
  uint32_t key = seed, left = counter, right = (counter >> 32) + (seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round, key += 0x9E3779B9u) {
    uint64_t const product = uint64_t(left) * 0xD256D193u;
    left = uint32_t(product >> 32) ^ key ^ right;
    right = product;
  }
  return {left, right};
}

// Whether a dropout keeps an element.
__device__ __forceinline__ bool keeps(int64_t seed, int64_t counter, float p) {
  return float(philox(seed, counter).left >> 8) >= p * 16777216.f;
}

__device__ __forceinline__ float draw_uniform(int64_t seed, int64_t counter) {
  return float(philox(seed, counter).left >> 8) * 0x1p-24f;
}

// Division is a subroutine, which the usual divisors of an index do not need.
__device__ __forceinline__ bool is_power_of_two(int64_t x) { return x > 0 && (x & (x - 1)) == 0; }

// A divisor of 0 gives 0, and one of -1 must not overflow.
__device__ __forceinline__ int64_t trunc_mod(int64_t x, int64_t y) { return y == 0 || y == -1 ? 0 : x % y; }
__device__ __forceinline__ float trunc_mod(float x, float y) { return fmodf(x, y); }

// Whether a quotient that was rounded towards zero, and left this remainder, is above its floor.
template <class Number>
__device__ __forceinline__ bool is_rounded_up(Number rest, Number divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class Number>
__device__ __forceinline__ Number floor_mod(Number x, Number y) {
  if constexpr (sizeof(Number) == 8) {
    if (is_power_of_two(y)) return x & (y - 1);
  }
  Number const rest = trunc_mod(x, y);
  return is_rounded_up(rest, y) ? rest + y : rest;
}

__device__ __forceinline__ int64_t floor_div(int64_t x, int64_t y) {
  if (is_power_of_two(y)) return x >> __popcll(y - 1);
  if (y == 0 || y == -1) return uint64_t(x) * y;
  int64_t const quotient = x / y;
  return quotient - is_rounded_up(x - quotient * y, y);
}

// As Python divides. Without its remainder x is a multiple of y, so the nearest whole number is the quotient.
__device__ __forceinline__ float floor_div(float x, float y) {
  if (y == 0.f) return x / y;
  float const rest = fmodf(x, y), quotient = (x - rest) / y - is_rounded_up(rest, y);
  return quotient == 0.f ? copysignf(0.f, x / y) : floorf(quotient) + (quotient - floorf(quotient) > 0.5f);
}

// The functions below are within 2e-6 of the truth, relatively, and take about half the instructions of the
// maths library's. Each uses the hardware's approximations, and near zero, where those would cancel, a
// minimax polynomial. tanh.approx, which CUTLASS's own Tanh uses, is too coarse for a tolerance of 1e-4.
constexpr float kLog2E = 1.44269504f, kNearZero = 0.25f;

// Like `reciprocal`, it flushes subnormals to zero.
__device__ __forceinline__ float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The coefficients rise in degree.
__device__ __forceinline__ float polynomial(float, float last) { return last; }

template <class... Rest>
__device__ __forceinline__ float polynomial(float x, float first, float second, Rest... rest) {
  return fmaf(polynomial(x, second, rest...), x, first);
}

// Both are worked out, so that a warp does not branch.
__device__ __forceinline__ float by_size(float x, float small, float large) {
  return fabsf(x) < kNearZero ? small : large;
}

__device__ __forceinline__ float logistic(float x) { return reciprocal(1.f + two_to(-kLog2E * x)); }

__device__ __forceinline__ float hyperbolic_tangent(float x) {
  return by_size(x, x * polynomial(x * x, 1.f, -0.333246057f, 0.128770706f),
                 1.f - 2.f * reciprocal(1.f + two_to(2.f * kLog2E * x)));
}

__device__ __forceinline__ float exp_minus_one(float x) {
  return by_size(x, x * polynomial(x, 1.f, 0.499998322f, 0.16666616f, 0.0417749342f, 0.00835385236f),
                 two_to(kLog2E * x) - 1.f);
}

// `excess` is x - 1. The caller gives both, since either may have lost digits that the other has.
__device__ __forceinline__ float logarithm(float x, float excess) {
  float const ratio = polynomial(excess, 1.f, -0.500003383f, 0.333342738f, -0.249548676f, 0.199277078f,
                                 -0.181101684f, 0.159335822f);
  return by_size(excess, excess * ratio, __logf(x));
}

__device__ __forceinline__ float log_one_plus(float x) { return logarithm(1.f + x, x); }

// The normal distribution's mass beyond |x|, to within 2e-7 absolutely. Its logarithm is fitted up to 6, and
// goes on falling.
__device__ __forceinline__ float normal_tail(float x) {
  return two_to(polynomial(fabsf(x), -1.f, -1.15110604f, -0.45919828f, -0.0525336186f, 0.00712687234f,
                           -0.000191708628f, -0.000161291883f, 3.37374338e-5f, -2.33491915e-6f));
}

__device__ __forceinline__ float normal_below(float x) {
  float const tail = normal_tail(x);
  return x > 0.f ? 1.f - tail : tail;
}

__device__ __forceinline__ float error_function(float x) {
  return by_size(x, x * polynomial(x * x, 1.12837897f, -0.376068527f, 0.110355556f),
                 copysignf(1.f - 2.f * normal_tail(1.41421356f * x), x));
}

// tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). From x = 20 on it rounds to 1.
__device__ __forceinline__ float tanh_softplus(float x) {
  float const e = two_to(kLog2E * fminf(x, 20.f)), n = e * (e + 2.f);
  return n * reciprocal(n + 2.f);
}

// x - k pi, with pi in three parts.
__device__ __forceinline__ float less_pi(float x, float k) {
  return fmaf(k, 3.43019883e-15f, fmaf(k, 8.74227766e-8f, fmaf(k, -3.14159274f, x)));
}

// sin(x + phase pi). sinf has a slow path for large x that costs every kernel a stack frame. Here whole turns go
// first, in one rough step, so the error stays under 2e-6 absolutely up to 1e8, and then grows with x.
__device__ __forceinline__ float wave(float x, float phase) {
  constexpr float kInversePi = 0.318309886f, kReach = 1.58f;
  float const near = less_pi(x, 2.f * rintf(x * (0.5f * kInversePi)));
  float const k = rintf(fmaf(near, kInversePi, phase));
  float const r = min_nan(max_nan(less_pi(near, k - phase), -kReach), kReach);
  float const sine = r * polynomial(r * r, 1.f, -0.166666602f, 0.00833307954f, -0.000198104124f, 2.60725243e-6f);
  return __float2int_rn(k) & 1 ? -sine : sine;
}

// Box and Muller's transform, whose tails end at 6.76. A float near 1 has lost the low bits of the word, so the
// logarithm gets them from its complement.
__device__ __forceinline__ float draw_normal(int64_t seed, int64_t counter) {
  RandomWords const words = philox(seed, counter);
  float const unit = (float(words.left) + 0.5f) * 0x1p-32f, excess = (float(~words.left) + 0.5f) * -0x1p-32f;
  float const angle = float(int32_t(words.right)) * (3.14159265f * 0x1p-31f);
  return square_root(-2.f * logarithm(unit, excess)) * wave(angle, 0.5f);
}

}  // namespace ucutlass
