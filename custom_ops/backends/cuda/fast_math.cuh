// The special function unit's instructions, without the code that CUDA's functions add for subnormal numbers.
#pragma once

namespace fdops::cuda {

constexpr float kLog2e = 1.44269504088896341f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of a normal number, to its last bit but one.
__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is 2^-11, which is that of rounding to float16.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fdops::cuda
