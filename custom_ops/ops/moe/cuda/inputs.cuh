// How the kernels of moe read their inputs, and convert a lane's part of a row.
#pragma once

#include "backends/cuda/vectors.cuh"
#include "ops/moe/op.h"
#include "ops/rowwise/cuda/spans.cuh"

namespace fdops::cuda {

// A slot's expert among this rank's, or -1. A kernel that has not waited may find an earlier call's ids in L1.
__device__ __forceinline__ int local_expert(const MoeProblem& p, int slot) {
  const int64_t expert = __ldcg(p.experts + slot) - p.first_expert;
  return expert >= 0 && expert < p.expert_count ? expert : -1;
}

template <typename T, int kWidth>
__device__ __forceinline__ void to_floats(const Vector<T, kWidth>& vector, float (&values)[kWidth]) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = vector[i];
}

__device__ __forceinline__ uint2 to_e4m3(const float (&values)[8]) {
  uint2 bytes;
  rowwise::store_e4m3(reinterpret_cast<uint8_t*>(&bytes), values);
  return bytes;
}

}  // namespace fdops::cuda
