// Hopper's asynchronous machinery, over CuTe's instruction wrappers: tensor maps, wgmma and pipeline barriers.
// Unless a kernel says otherwise, a shared-memory operand is a stack of 128-byte rows with the 128-byte swizzle, in
// groups of eight that are aligned to 1024 bytes.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "backends/cuda/launch.cuh"

namespace fdops::cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ void arrive_as_warp(const Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// A place in a ring of buffers. The phase flips with each lap.
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;
  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }
};

// Sizes and boxes count elements, innermost axis first. Strides count bytes, and leave the innermost axis out.
template <int kRank>
CUtensorMap tensor_map(CUtensorMapDataType type, const void* data, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank],
                       CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = FDOPS_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, type, kRank, const_cast<void*>(data), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(FDOPS_FAILED, "cuTensorMapEncodeTiled failed with error ", result);
  return map;
}

// Describes an operand to wgmma. slab_bytes is the distance between 128-byte columns of a transposed operand, and
// group_bytes that between groups of eight rows.
__device__ __forceinline__ uint64_t wgmma_descriptor(const void* shared, int slab_bytes = 16, int group_bytes = 1024) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;
  return kSwizzle128 | uint64_t(group_bytes / 16) << 32 | uint32_t(slab_bytes / 16) << 16 |
         (cute::cast_smem_ptr_to_uint(shared) & 0x3ffff) / 16;
}

// The start address is in the descriptor's low word, and never carries out of it.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  uint32_t low = uint32_t(descriptor) + bytes / 16;
  compute_now(low);
  return (descriptor & ~uint64_t{UINT32_MAX}) | low;
}

template <typename Op, size_t... kIndex, typename... Operands>
__device__ __forceinline__ void wgmma_spread(float* sum, bool accumulate, std::index_sequence<kIndex...>,
                                             Operands... operands) {
  Op::fma(operands..., sum[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
}

// sum = (accumulate ? sum : 0) + A * B, where Op is one of CuTe's wgmma instructions and the operands are its own.
template <typename Op, int kCount, typename... Operands>
__device__ __forceinline__ void wgmma(float (&sum)[kCount], bool accumulate, Operands... operands) {
  wgmma_spread<Op>(sum, accumulate, std::make_index_sequence<kCount>{}, operands...);
}

// Keeps the compiler from moving uses of registers across the start or the end of an asynchronous wgmma.
template <typename T, int kCount>
__device__ __forceinline__ void pin_registers(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace fdops::cuda
