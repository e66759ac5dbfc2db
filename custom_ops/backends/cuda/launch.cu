// Launches go straight to the driver, which spares the host a tenth of each one's time.
#include <map>
#include <mutex>
#include <utility>

#include "backends/cuda/launch.cuh"

namespace fdops::cuda {
namespace {

// What is known about a kernel on one card.
struct LoadedKernel {
  cudaKernel_t handle = nullptr;
  int shared_limit = 32 * 1024;                    // of dynamic shared memory
  std::map<std::pair<int, int>, int> ctas_per_sm;  // by threads and dynamic shared memory
};

std::mutex mutex;

// The caller holds the mutex. This raises the kernel's limit of shared memory if that is needed.
LoadedKernel& load(const void* kernel, int shared_bytes, const Card& card) {
  static std::map<std::pair<int, const void*>, LoadedKernel> known;
  LoadedKernel& loaded = known[{card.id, kernel}];
  if (!loaded.handle) check(cudaGetKernel(&loaded.handle, kernel), "loading a kernel");
  if (shared_bytes > loaded.shared_limit) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
    loaded.shared_limit = shared_bytes;
  }
  return loaded;
}

CUfunction handle_of(const void* kernel, int shared_bytes, const Card& card) {
  const std::lock_guard lock(mutex);
  return reinterpret_cast<CUfunction>(load(kernel, shared_bytes, card).handle);
}

}  // namespace

int resident_ctas_untyped(const void* kernel, int threads, int shared_bytes, const Card& card) {
  const std::lock_guard lock(mutex);
  int& per_sm = load(kernel, shared_bytes, card).ctas_per_sm[{threads, shared_bytes}];
  if (per_sm == 0) {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, threads, shared_bytes), "sizing a grid");
    if (per_sm == 0) fail(FDOPS_UNSUPPORTED, "a kernel does not fit on a multiprocessor of ", card.name);
  }
  return per_sm * card.sms;
}

void launch_untyped(const void* kernel, const LaunchShape& shape, const Context& context,
                    const void* const* arguments) {
  const auto& [grid, threads, shared_bytes, cluster] = shape;
  CUlaunchAttribute attributes[3];
  CUlaunchConfig config{grid.x, grid.y, grid.z, threads.x, threads.y, threads.z};
  config.sharedMemBytes = shared_bytes;
  config.hStream = static_cast<CUstream>(context.stream);
  config.attrs = attributes;
  if (context.overlaps) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster.x * cluster.y * cluster.z > 1) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
#if CUDA_VERSION >= 13000  // not every driver for CUDA 12 has this attribute
  // An SM cannot take shared memory from its L1 cache while a CTA runs, and the next kernel may need it by then. Only a
  // kernel that uses little shared memory is better off with the cache.
  if (context.overlaps && shared_bytes > 32 * 1024) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attribute.value.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
#endif
  static const auto start = FDOPS_DRIVER_FUNCTION(cuLaunchKernelEx);
  const CUfunction function = handle_of(kernel, shared_bytes, context.card);
  check(start(&config, function, const_cast<void**>(arguments), nullptr), "launching a kernel");
}

}  // namespace fdops::cuda
