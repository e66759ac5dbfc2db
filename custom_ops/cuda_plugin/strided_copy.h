// A copy between two views of device memory that have the same shape.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "include/fdops.h"

namespace fdops::plugin {

struct StridedCopy {
  void* to;
  const void* from;
  int element_bytes;
  int rank;
  int64_t elements;  // positive
  int64_t shape[FDOPS_MAX_RANK], to_strides[FDOPS_MAX_RANK], from_strides[FDOPS_MAX_RANK];
};

cudaError_t launch(const StridedCopy& copy, cudaStream_t stream);

}  // namespace fdops::plugin
