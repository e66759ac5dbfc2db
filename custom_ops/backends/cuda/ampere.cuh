// What every supported card has: cp.async, ldmatrix, and the swizzle that keeps both free of bank conflicts.
// Shared memory is addressed by its 32-bit offsets.
#pragma once

#include <cstdint>

namespace fdops::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

// Not __CUDA_ARCH__ == 900, which also holds in the PTX that later cards compile for themselves. Telling the two apart
// takes a second compilation, so this is false in a portable .cu file that does not name it: use it for speed alone.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kOnHopper = true;
#else
constexpr bool kOnHopper = false;
#endif

// Tells the compiler that the lanes agree, which keeps what follows from the value in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A barrier for kThreads threads that may reach it from different code, which __syncthreads() and bar.sync forbid.
template <int kId, int kThreads>
__device__ __forceinline__ void meet() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// Where a row's 16-byte chunk lies in a tile. For 128-byte rows this is also TMA's and wgmma's swizzle.
template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t chunk) {
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);
  return row * kRowBytes + (chunk ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// From swizzled(row, 0 or 1), the chunk an even number further on. Cheap when that number is a constant.
__device__ __forceinline__ uint32_t advance_chunks(uint32_t offset, uint32_t chunks) {
  return (offset ^ chunks % 8 * 16) + chunks / 8 * 128;
}

// What is read only once should leave the L2 cache first. Else deep queues of such reads lose 15% on an H100.
// Only Hopper gets the hint, because ptxas 13.0 can encode it as an illegal instruction (an odd `desc[UR1]`, when part
// of the shared address is uniform), and only there do the tests run every kernel.
enum class Eviction { kNormal, kFirst };

__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_to_l1(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

__device__ __forceinline__ void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Both are multiples of 16. Before Hopper this does nothing.
__device__ __forceinline__ void prefetch_to_l2(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Copies kBytes to shared memory, or writes zeros there without reading.
template <int kBytes, Eviction kEviction = Eviction::kNormal>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool read = true) {
  const int bytes = read ? kBytes : 0;
  if constexpr (kOnHopper && kBytes == 16 && kEviction == Eviction::kFirst) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from), "r"(bytes),
                 "l"(evict_first_policy())
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes), "n"(kBytes)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillInFlight>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

// A store that will not be read again soon. Unlike __stcs, it lets the compiler move loads from shared memory past it.
__device__ __forceinline__ void store_streaming(void* to, uint4 bits) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z),
               "r"(bits.w));
}

// Four 8x8 matrices of 16-bit elements; lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t from) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  }
}

}  // namespace fdops::cuda
