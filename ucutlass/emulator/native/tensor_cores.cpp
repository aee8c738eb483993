// The dot product of a tensor core, bit for bit. wgmma, tcgen05 and mma.sync all use it.
//
// The hardware adds a block of exact products and the accumulator in one step. It cuts each of them, toward
// zero, to a fixed number of bits below the largest exponent among them, adds the rest exactly, and truncates
// the sum. A product's exponent is the sum of its factors' exponents: products are not normalised.
// The parameters are those of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores".
#include <cmath>

#include "tensor_cores.h"

namespace emulator {
namespace {

struct Adder {
  u32 products;     // in a block
  s32 kept_bits;    // below the largest exponent
  s32 result_bits;  // of the sum's fraction
  s32 lowest_exponent;
};

Adder adder_for(Element element) {
  bool is_wide = session->capability >= 90;
  u32 products = depth_of(element) / (is_wide ? 1 : 2);
  if (depth_of(element) == 32 && session->capability < 100) return {products, 13, 13, -133};
  return is_wide ? Adder{products, 25, 23, -133} : Adder{products, 24, 23, -132};
}

// An infinity or a NaN outweighs even a zero factor.
constexpr s32 kNonFiniteExponent = 10000;

// One sum, whatever its range. A factor's neighbour along K is a step away.
f32 add_block(const Adder& adder, const f32* a, u32 a_step, const f32* b, u32 b_step, f32 c, s32 largest) {
  if (largest > kNonFiniteExponent / 2) {
    f64 sum = c;
    for (u32 k = 0; k < adder.products; ++k) sum += f64(a[k * a_step]) * b[k * b_step];
    return sum == sum ? f32(sum) : get_f32(0x7fffffff);
  }
  f64 scale = std::ldexp(1., adder.kept_bits - std::max(largest, adder.lowest_exponent));
  s64 units = s64(c * scale);
  for (u32 k = 0; k < adder.products; ++k) units += s64(scale * a[k * a_step] * b[k * b_step]);
  f64 sum = units / scale;
  if (std::fabs(sum) >= 0x1p128) return std::copysign(INFINITY, sum);
  return get_f32(put_f32(round_to_f32(rz, sum)) & ~0u << (23 - adder.result_bits));
}

constexpr u32 kLanes = 8, kRowsAtOnce = 4;
typedef f32 Floats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef s32 Integers __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef f64 Doubles __attribute__((vector_size(8 * kLanes)));
typedef u64 DoubleBits __attribute__((vector_size(8 * kLanes)));

// While the largest exponent is in this range, f32 holds exactly every product that is not cut to zero.
constexpr s32 kLowestInF32 = -90, kHighestInF32 = 120;

__attribute__((always_inline)) inline void find_exponents(const f32* values, u32 count, s32 subnormal,
                                                          s32* exponents) {
  for (u32 k = 0; k < count; k += kLanes) {
    Integers magnitude = *(const Integers*)&values[k] & 0x7fffffff, exponent = (magnitude >> 23) - 127;
    exponent = exponent < subnormal ? subnormal : exponent;
    exponent = exponent == 128 ? kNonFiniteExponent : exponent;
    *(Integers*)&exponents[k] = magnitude == 0 ? kZeroExponent : exponent;
  }
}

// The same sums as add_block's, for a whole matrix, eight columns at a time.
VECTORISED void add_blocks(const Adder& adder, const Factor& a, const Factor& b, u32 first, f32* d) {
  const u32 m = a.extent, n = b.extent, products = adder.products;
  const f32 *a_values = a.values + first * m, *b_values = b.values + first * n;
  s32 a_exponents[kMostDepth * kMostRows], b_exponents[kMostDepth * kMostColumns];
  find_exponents(a_values, products * m, subnormal_exponent(a.element), a_exponents);
  find_exponents(b_values, products * n, subnormal_exponent(b.element), b_exponents);
  for (u32 column = 0; column < n; column += kLanes)
    for (u32 row = 0; row < m; row += kRowsAtOnce) {
      Integers largest[kRowsAtOnce], units[kRowsAtOnce] = {}, unusual = {};
      Floats before[kRowsAtOnce], scale[kRowsAtOnce];
#pragma GCC unroll 4
      for (u32 r = 0; r < kRowsAtOnce; ++r) {
        before[r] = *(Floats*)&d[(row + r) * n + column];
        find_exponents((f32*)&before[r], kLanes, -126, (s32*)&largest[r]);
      }
      for (u32 k = 0; k < products; ++k)
#pragma GCC unroll 4
        for (u32 r = 0; r < kRowsAtOnce; ++r) {
          Integers exponent = a_exponents[k * m + row + r] + *(Integers*)&b_exponents[k * n + column];
          largest[r] = exponent > largest[r] ? exponent : largest[r];
        }
#pragma GCC unroll 4
      for (u32 r = 0; r < kRowsAtOnce; ++r) {
        Integers is_outside = (largest[r] < kLowestInF32) | (largest[r] > kHighestInF32);
        unusual |= is_outside & (largest[r] > kZeroExponent / 2);
        scale[r] = Floats((127 + adder.kept_bits - (is_outside ? 0 : largest[r])) << 23);
      }
      // Sixteen products of 27 bits just fit 32 bits. Any others, and the accumulator, are added in doubles.
      Integers earlier[kRowsAtOnce] = {};
      for (u32 k = 0; k < products; ++k) {
        if (k == 16) std::swap(units, earlier);
#pragma GCC unroll 4
        for (u32 r = 0; r < kRowsAtOnce; ++r) {
          Floats product = a_values[k * m + row + r] * *(const Floats*)&b_values[k * n + column];
          units[r] += __builtin_convertvector(product * scale[r], Integers);
        }
      }
#pragma GCC unroll 4
      for (u32 r = 0; r < kRowsAtOnce; ++r) {
        Integers carried = __builtin_convertvector(before[r] * scale[r], Integers);
        Doubles sum = __builtin_convertvector(units[r], Doubles) + __builtin_convertvector(carried, Doubles);
        if (products > 16) sum += __builtin_convertvector(earlier[r], Doubles);
        sum = Doubles(DoubleBits(sum) & ~0ull << (52 - adder.result_bits));
        Floats unit = Floats((254 << 23) - Integers(scale[r]));
        *(Floats*)&d[(row + r) * n + column] = __builtin_convertvector(sum, Floats) * unit;
      }
      auto* flags = (const u64*)&unusual;
      if (!(flags[0] | flags[1] | flags[2] | flags[3])) continue;
      for (u32 r = 0; r < kRowsAtOnce; ++r)
        for (u32 lane = 0; lane < kLanes; ++lane)
          if (unusual[lane])
            d[(row + r) * n + column + lane] = add_block(
                adder, a_values + row + r, m, b_values + column + lane, n, before[r][lane], largest[r][lane]);
    }
}

// The 32 products of one instruction stay below 2^24, so f32 adds them exactly. The accumulator wraps.
VECTORISED void add_integers(const Factor& a, const Factor& b, f32* d) {
  typedef u32 Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  for (u32 row = 0; row < a.extent; ++row)
    for (u32 column = 0; column < b.extent; column += kLanes) {
      Floats sum = {};
      for (u32 k = 0; k < kMostDepth; ++k)
        sum += a.values[k * a.extent + row] * *(const Floats*)&b.values[k * b.extent + column];
      *(Words*)&d[row * b.extent + column] += Words(__builtin_convertvector(sum, Integers));
    }
}

// On Hopper and the B200, mma.sync in fp8 is made of two in f16, each with every other pair of elements, and
// then an addition that rounds to nearest.
void add_as_halves(const f32* a, const f32* b, f32* d) {
  f32 sums[16 * 8] = {}, left[16 * 16], right[16 * 8];
  for (u32 half = 0; half < 2; ++half) {
    for (u32 k = 0; k < 16; ++k) {
      u32 from = k / 2 * 4 + half * 2 + k % 2;
      std::copy_n(a + from * 16, 16, left + k * 16), std::copy_n(b + from * 8, 8, right + k * 8);
    }
    multiply_add({Element::f16, 16, left}, {Element::f16, 8, right}, sums);
  }
  for (u32 i = 0; i < 16 * 8; ++i) d[i] += sums[i];
}

}  // namespace

void multiply_add(const Factor& a, const Factor& b, f32* d) {
  session->multiply_adds += a.extent * b.extent * depth_of(a.element);
  if (is_integer(a.element)) return add_integers(a, b, d);
  Adder adder = adder_for(a.element);
  for (u32 first = 0; first < depth_of(a.element); first += adder.products) add_blocks(adder, a, b, first, d);
}

// A register holds four bytes of K. Lane 4r + c holds those at c and c + 4, of row r and, with two
// halves, of row r + 8.
void unpack_fragment(Thread& t, int first, u32 halves, Element element, u32 extent, f32* values) {
  with_format(element, [&](auto bits, auto decode) {
    const u32 each = element == Element::e2m1 ? 8 : 4 / sizeof bits;
    for (u32 chunk = 0; chunk < 2; ++chunk)
      for (u32 half = 0; half < halves; ++half) {
        u64 word = t.operand(first + chunk * halves + half);
        f32* to = values + (chunk * 4 + t.lane % 4) * each * extent + t.lane / 4 + half * 8;
        for (u32 at = 0; at < each; ++at) to[at * extent] = decode(word >> 32 / each * at);
      }
  });
}

// The operands from `first` on are a word of scales, the first of its bytes that count, and the lanes of each
// quad that give it: one for each of the quad's `halves` of the matrix.
static void gather_scales(Thread& t, int first, u32 halves, Scales& scales) {
  u32 byte = u16(t.operand(first + 1)), givers = u16(t.operand(first + 2));
  if (byte > 3 || byte % scales.count || givers >= 4 / halves)
    fail(t, "unsupported", format("this mma.sync has no scales at the selectors {%u, %u}", byte, givers));
  if (t.lane % 4 / halves == givers) scales.words[t.lane / 4 + t.lane % halves * 8] = t.operand(first) >> 8 * byte;
}

// m16n8, with 32 bytes of K. Operands: four results, four registers of A, two of B, four addends, and if a row
// has `scales`, three for those of A and three for those of B.
void mma_sync(Thread& t, Element a_element, Element b_element, u32 scales, bool scales_are_powers) {
  u32 lanes = gather(t, ~0u);
  if (!lanes) return;
  if (lanes != ~0u) fail(t, "barrier", "mma.sync needs all 32 lanes");
  f32 a[2 * kMostDepth * 16], b[2 * kMostDepth * 8], d[16][8];
  Scales of_a{scales, scales_are_powers, std::vector<u32>(scales ? 16 : 0)}, of_b = of_a;
  auto sum = [&](Thread& lane, u32 i) -> f32& {
    return d[lane.lane / 4 + i / 2 * 8][lane.lane % 4 * 2 + i % 2];
  };
  for_lanes(*t.warp, lanes, [&](Thread& lane) {
    unpack_fragment(lane, 4, 2, a_element, 16, a);
    unpack_fragment(lane, 8, 1, b_element, 8, b);
    for (u32 i = 0; i < 4; ++i) sum(lane, i) = get_f32(lane.operand(10 + i));
    if (scales) gather_scales(lane, 14, 2, of_a), gather_scales(lane, 17, 1, of_b);
  });
  bool is_fp8 = a_element == Element::e4m3 || a_element == Element::e5m2;
  if (scales) multiply_add_scaled({a_element, 16, a}, of_a, {b_element, 8, b}, of_b, d[0]);
  else if (is_fp8 && (session->capability == 90 || session->capability / 10 == 10)) add_as_halves(a, b, d[0]);
  else multiply_add({a_element, 16, a}, {b_element, 8, b}, d[0]);
  for_lanes(*t.warp, lanes, [&](Thread& lane) {
    for (u32 i = 0; i < 4; ++i) lane.operand(i) = put_f32(sum(lane, i));
    advance(lane);
  });
}

}  // namespace emulator
