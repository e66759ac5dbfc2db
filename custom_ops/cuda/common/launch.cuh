// Launching kernels, and what the host knows about the device.
//
// On Hopper every kernel is launched as a programmatic dependent: it may start while the kernel before it still runs.
// So every kernel calls wait_for_previous_kernel() before it touches global memory, on every path, which also keeps
// the order transitive.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"
#include "cuda/kernels.h"

namespace fdops::cuda {

inline void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  fail(FDOPS_FAILED, "CUDA failed while ", doing, ": ", cudaGetErrorString(error));
}

FDOPS_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

struct DeviceInfo {
  int id;
  char name[256];
  int arch;  // 80, 89, 90, ...
  int sms;
  int shared_bytes_per_sm;
  int shared_bytes_per_block;
  bool dependent_launch;  // the code that runs here was compiled with the waits in it
};

const DeviceInfo& device_info();

// Raises a kernel's limit of dynamic shared memory, once per device.
void allow_shared_memory(const void* kernel, int bytes);

struct LaunchShape {
  dim3 grid;
  dim3 threads;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};
};

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, void* stream, const Args&... args) {
  if (shape.shared_bytes > 32 * 1024) allow_shared_memory(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (device_info().dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  const cudaLaunchConfig_t config{
      shape.grid, shape.threads, static_cast<size_t>(shape.shared_bytes), static_cast<cudaStream_t>(stream),
      attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

#if __CUDA_ARCH__ >= 900
constexpr bool kLaunchesEarly = true;
#else
constexpr bool kLaunchesEarly = false;
#endif

__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kLaunchesEarly) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Keeps the compiler from putting off the computation of a value until it is used.
template <typename Word>
__device__ __forceinline__ void compute_now(Word& value) {
  asm volatile("" : "+r"(value));
}

__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (kLaunchesEarly) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace fdops::cuda
