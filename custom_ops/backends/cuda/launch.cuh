// Launching kernels.
//
// From Hopper on, every kernel is launched as a programmatic dependent, unless FDOPS_OVERLAP is 0: it may start while
// the kernel before it still runs. So every kernel calls wait_for_previous_kernel() before it touches what that one may
// still use, and some thread of it does so on every path, which keeps the order transitive. Until its wait returns,
// still earlier kernels may be running too, since some let the next one start before they have waited.
#pragma once

#include <type_traits>

#include "backends/cuda/context.h"
#include "backends/cuda/driver.h"

namespace fdops::cuda {

FDOPS_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

struct LaunchShape {
  dim3 grid;
  dim3 threads;
  int shared_bytes = 0;
  dim3 cluster = {1, 1, 1};
};

void launch_untyped(const void* kernel, const LaunchShape& shape, const Context& context, const void* const* arguments);

template <typename... Params>
void launch(void (*kernel)(Params...), const LaunchShape& shape, const Context& context,
            const std::decay_t<Params>&... args) {
  const void* const arguments[] = {&args...};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, context, arguments);
}

int resident_ctas_untyped(const void* kernel, int threads, int shared_bytes, const Card& card);

// How many CTAs of a kernel the card can run at once, which is the grid of a persistent kernel.
template <typename... Params>
int resident_ctas(void (*kernel)(Params...), int threads, int shared_bytes, const Card& card) {
  return resident_ctas_untyped(reinterpret_cast<const void*>(kernel), threads, shared_bytes, card);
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
