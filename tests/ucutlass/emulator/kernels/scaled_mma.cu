// Built for sm_120a. Only wide tests use it.
// One block-scaled mma.sync. CuTe's atoms issue it, and their own layouts say which lane holds what. Each
// matrix is column-major with K as its columns, and has one byte for each element and for that element's scale.
#include "cute/tensor.hpp"
#include "cute/atom/mma_traits_sm120.hpp"

using namespace cute;

// Packs every `step`-th of a lane's values into words.
template <int Bits, int Step, class Layout, class Word>
__device__ void gather(Word* words, uint8_t const* from, Layout layout) {
  constexpr int kEach = 8 * sizeof(Word) / Bits;
  for (int i = 0; i < size<1>(layout) / Step; ++i)
    words[i / kEach] |= Word(from[layout(int(threadIdx.x), i * Step)]) << i % kEach * Bits;
}

template <class Atom, int Bits, int Group>
__global__ void atom_kernel(uint8_t const* a, uint8_t const* b, uint8_t const* sa, uint8_t const* sb, float* d) {
  using Traits = MMA_Traits<Atom>;
  uint32_t x[4] = {}, y[2] = {};
  std::remove_extent_t<typename Atom::SFARegisters> of_a = 0, of_b = 0;
  gather<Bits, 1>(x, a, typename Traits::ALayout{});
  gather<Bits, 1>(y, b, typename Traits::BLayout{});
  gather<8, Group>(&of_a, sa, typename Traits::SFALayout{});
  gather<8, Group>(&of_b, sb, typename Traits::SFBLayout{});
  auto const sum = [&](int i) -> float& { return d[typename Traits::CLayout{}(int(threadIdx.x), i)]; };
  Atom::fma(sum(0), sum(1), sum(2), sum(3), x[0], x[1], x[2], x[3], y[0], y[1], sum(0), sum(1), sum(2), sum(3),
            of_a, of_b);
}

extern "C" int product(uint8_t* a, uint8_t* b, uint8_t* sa, uint8_t* sb, float* d, int format) {
  using namespace SM120::BLOCKSCALED;
  using E2M1 = float_e2m1_t;
  auto* const kernel =
      format == 0   ? atom_kernel<SM120_16x8x32_TN_VS<float_e4m3_t, float_e4m3_t, float, float_ue8m0_t, 32>, 8, 32>
      : format == 1 ? atom_kernel<SM120_16x8x64_TN_VS<E2M1, E2M1, float, float_ue8m0_t, 32>, 4, 32>
                    : atom_kernel<SM120_16x8x64_TN_VS<E2M1, E2M1, float, float_ue4m3_t, 16>, 4, 16>;
  kernel<<<1, 32>>>(a, b, sa, sb, d);
  return cudaGetLastError();
}

// Lane i gives the scale 2^(i + 32 * byte - 64) of A or of B, and one product is 1.
template <int Byte, int Lanes, bool OfA>
__global__ void selector_kernel(float* d) {
  uint32_t const one = threadIdx.x % 4 ? 0 : 0x38, scales = 0x9f7f5f3f + threadIdx.x * 0x01010101;
  d += threadIdx.x / 4 * 8 + threadIdx.x % 4 * 2;
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0 "
      "{%0, %1, %2, %3}, {%4, %4, %5, %5}, {%4, %5}, {%0, %1, %2, %3}, %6, {%7, %8}, %9, {%7, %10};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[64]), "+f"(d[65])
      : "r"(one), "r"(0), "r"(OfA ? scales : 0x7f7f7f7f), "h"(uint16_t(Byte)), "h"(uint16_t(OfA * Lanes)),
        "r"(OfA ? 0x7f7f7f7f : scales), "h"(uint16_t(!OfA * Lanes)));
}

extern "C" int selected(float* d, int of_a) {
  (of_a ? selector_kernel<2, 1, true> : selector_kernel<1, 3, false>)<<<1, 32>>>(d);
  return cudaGetLastError();
}
