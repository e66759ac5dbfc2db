// With few rows for each expert the weights set the pace, and memory would idle until the next GEMM starts. So the
// kernel before it asks the L2 cache for some of them.
#pragma once

#include "ops/moe/cuda/chunk.h"
#include "ops/moe/cuda/inputs.cuh"

namespace fdops::cuda {

constexpr int kWeightPrefetchCtas = 132;

// Each of the first CTAs takes a part of the matrix of one of the first slots' experts. Tuned on an H100.
__device__ __forceinline__ void prefetch_weights(const MoeChunk& chunk, const ExpertWeights& weights,
                                                 int64_t elements) {
  constexpr int kSlots = 12;
  constexpr int kCtaBytes = 64 << 10;
  if (chunk.tile_m >= 128 || blockIdx.x >= kWeightPrefetchCtas || threadIdx.x != blockDim.x - 1) return;
  const MoeProblem& p = chunk.problem;
  const int slots = min(chunk.slots, kSlots);
  const int expert = local_expert(p, blockIdx.x % slots);
  const int64_t bytes = elements * element_bytes(p.weight_dtype);
  const int first = blockIdx.x / slots * kCtaBytes;
  if (expert >= 0 && first + kCtaBytes <= bytes) prefetch_to_l2(weights.data + expert * bytes + first, kCtaBytes);
}

}  // namespace fdops::cuda
