// Each thread copies single elements, and finds their offsets from their row-major index.
#include <algorithm>

#include "cuda_plugin/strided_copy.h"

namespace fdops::plugin {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

template <typename Element>
__global__ void copy_elements(const __grid_constant__ StridedCopy copy) {
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < copy.elements; index += gridDim.x * kThreads) {
    int64_t to = 0, from = 0, rest = index;
    for (int axis = copy.rank - 1; axis >= 0; --axis) {
      const int64_t coordinate = rest % copy.shape[axis];
      rest /= copy.shape[axis];
      to += coordinate * copy.to_strides[axis];
      from += coordinate * copy.from_strides[axis];
    }
    static_cast<Element*>(copy.to)[to] = static_cast<const Element*>(copy.from)[from];
  }
}

}  // namespace

cudaError_t launch(const StridedCopy& copy, cudaStream_t stream) {
  const auto kernel = copy.element_bytes == 1   ? copy_elements<uint8_t>
                      : copy.element_bytes == 2 ? copy_elements<uint16_t>
                      : copy.element_bytes == 4 ? copy_elements<uint32_t>
                      : copy.element_bytes == 8 ? copy_elements<uint64_t>
                                                : copy_elements<uint4>;
  const dim3 blocks(std::min((copy.elements + kThreads - 1) / kThreads, kMaxBlocks));
  void* arguments[] = {const_cast<StridedCopy*>(&copy)};
  return cudaLaunchKernel(kernel, blocks, dim3(kThreads), arguments, 0, stream);
}

}  // namespace fdops::plugin
