// How a kernel reports an index that is out of range.
#pragma once

// What `assert` calls. With NDEBUG no header declares it.
extern "C" __host__ __device__ void __assert_fail(char const*, char const*, unsigned, char const*) noexcept
    __attribute__((noreturn));

namespace ucutlass {

// The device-side assertion that PyTorch's indexing kernels raise too.
__device__ __forceinline__ void require_in_range(bool holds) {
  if (!holds) __assert_fail("index out of range", "ucutlass", 0, "subscript");
}

}  // namespace ucutlass
