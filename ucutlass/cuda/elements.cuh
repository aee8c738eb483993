// Element types, and short vectors of them that stay packed in registers until they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "scalar.cuh"

namespace ucutlass {

// Each type names its bits in memory, and converts them to and from the float or int64_t of a step.

struct F32 {
  using Bits = uint32_t;
  static __device__ __forceinline__ float decode(Bits bits) { return __uint_as_float(bits); }
  static __device__ __forceinline__ Bits encode(float x) { return __float_as_uint(x); }
};

struct F16 {
  using Bits = uint16_t;
  static __device__ __forceinline__ float decode(Bits bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static __device__ __forceinline__ Bits encode(float x) {
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
};

struct BF16 {
  using Bits = uint16_t;
  static __device__ __forceinline__ float decode(Bits bits) { return __uint_as_float(uint32_t(bits) << 16); }
  static __device__ __forceinline__ Bits encode(float x) {
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
};

// Its exponent and mantissa, put in a float's place, are off by 2^120.
struct E4M3 {
  using Bits = uint8_t;
  static __device__ __forceinline__ float decode(Bits bits) {
    uint32_t const size = bits & 127;
    return __uint_as_float(uint32_t(bits >> 7) << 31 | (size == 127 ? 0x7fc00000 : size << 20)) * 0x1p120f;
  }
  static __device__ __forceinline__ Bits encode(float x) {
    uint32_t const bits = __float_as_uint(to_e4m3(x) * 0x1p-120f);
    return x != x ? 127 : bits >> 31 << 7 | (bits >> 20 & 127);
  }
};

// A power of two, without a sign or a zero.
struct E8M0 {
  using Bits = uint8_t;
  static __device__ __forceinline__ float decode(Bits bits) {
    return __uint_as_float(uint32_t(bits) << 23 | (bits == 0 || bits == 255) << 22);
  }
  static __device__ __forceinline__ Bits encode(float x) { return __float_as_uint(to_e8m0(x)) >> 23; }
};

template <class Integer>
struct Whole {
  using Bits = std::make_unsigned_t<Integer>;
  static __device__ __forceinline__ int64_t decode(Bits bits) { return Integer(bits); }
  static __device__ __forceinline__ Bits encode(int64_t x) { return Bits(x); }
};

struct Bool : Whole<uint8_t> {
  static __device__ __forceinline__ Bits encode(int64_t x) { return x != 0; }
};

// Wide accesses are spelled in PTX. In C++, the compiler takes them apart to share code with the narrow path.

template <int Bytes>
using Narrow = std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 2, uint16_t, uint8_t>>;

// Loads what this kernel does not write. From Hopper on, the grid before may still be writing it when this one
// starts, and the assembler could move a non-coherent load above the wait for that grid.
#if __CUDA_ARCH__ >= 900
#define UCUTLASS_READ_ONLY "ld.global."
#else
#define UCUTLASS_READ_ONLY "ld.global.nc."
#endif

#define UCUTLASS_LOAD(type, places, ...) \
  if constexpr (ReadOnly) asm volatile(UCUTLASS_READ_ONLY type " " places ";" : __VA_ARGS__ : "l"(from)); \
  else asm volatile("ld.global." type " " places ";" : __VA_ARGS__ : "l"(from) : "memory")

template <int Bytes, bool ReadOnly>
__device__ __forceinline__ void load_bytes(uint32_t* w, void const* from) {
  if constexpr (Bytes == 16) {
    UCUTLASS_LOAD("v4.u32", "{%0, %1, %2, %3}, [%4]", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  } else if constexpr (Bytes == 8) {
    UCUTLASS_LOAD("v2.u32", "{%0, %1}, [%2]", "=r"(w[0]), "=r"(w[1]));
  } else {
    w[0] = *static_cast<Narrow<Bytes> const*>(from);
  }
}

template <int Bytes>
__device__ __forceinline__ void store_bytes(void* to, uint32_t const* w) {
  if constexpr (Bytes == 16) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3])
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  } else {
    *static_cast<Narrow<Bytes>*>(to) = w[0];
  }
}

template <class Element, int Count>
struct Packed {
  using Bits = typename Element::Bits;
  static constexpr int kBytes = Count * sizeof(Bits), kAlignment = kBytes < 16 ? kBytes : 16;
  using Word = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(Bits);
  static constexpr int kWords = (Count + kPerWord - 1) / kPerWord;

  Word words[kWords];

  __device__ __forceinline__ Bits get(int i) const {
    return words[i / kPerWord] >> i % kPerWord * 8 * sizeof(Bits);
  }

  // The same for an `i` that is known only at run time, which would put `words` in local memory.
  __device__ __forceinline__ Bits pick(int i) const {
    Word word = words[0];
#pragma unroll
    for (int other = 1; other < kWords; ++other) word = unsigned(i) / kPerWord == other ? words[other] : word;
    return word >> unsigned(i) % kPerWord * 8 * sizeof(Bits);
  }

  // Only into a place that is clear.
  __device__ __forceinline__ void put(int i, Bits bits) {
    words[i / kPerWord] |= Word(bits) << i % kPerWord * 8 * sizeof(Bits);
  }

  static __device__ __forceinline__ bool is_aligned(Bits const* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % kAlignment == 0;
  }

  template <bool ReadOnly>
  __device__ __forceinline__ void load(Bits const* from) {
    uint32_t parts[(kBytes + 3) / 4];
#pragma unroll
    for (int at = 0; at < kBytes; at += 16) {
      load_bytes<kAlignment, ReadOnly>(parts + at / 4, reinterpret_cast<char const*>(from) + at);
    }
    memcpy(words, parts, sizeof words);
  }

  __device__ __forceinline__ void store(Bits* to) const {
    uint32_t parts[(kBytes + 3) / 4];
    memcpy(parts, words, sizeof words);
#pragma unroll
    for (int at = 0; at < kBytes; at += 16)
      store_bytes<kAlignment>(reinterpret_cast<char*>(to) + at, parts + at / 4);
  }
};

// An operand of bf16x3: each float as a high and a low bf16. A row holds 16 high parts, then their 16 low
// parts, and so on; zeros fill its last block.
constexpr int kSplitBlock = 16;

// `first` is a multiple of Count.
template <int Count>
__device__ __forceinline__ void store_split(uint16_t* row, int64_t first, float const (&values)[Count]) {
  Packed<BF16, Count> high{}, low{};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    uint16_t const leading = BF16::encode(values[i]);
    high.put(i, leading);
    low.put(i, BF16::encode(values[i] - BF16::decode(leading)));
  }
  uint16_t* to = row + (first & -kSplitBlock) + first;
  high.store(to);
  low.store(to + kSplitBlock);
}

}  // namespace ucutlass
