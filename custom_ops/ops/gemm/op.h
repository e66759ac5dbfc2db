// fp8_gemm and linear: out[m, n] = sum_k x[m, k] * weight[n, k] + bias[n].
// An FP8 element counts as its value times the scale of its row, or of its block.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

struct Matrix {
  const uint8_t* data;
  int64_t row_stride, k_stride;  // in bytes
};

struct GemmProblem {
  fdops_dtype dtype;  // of both operands: e4m3, e5m2, float16, bfloat16, or float32 on the CPU
  fdops_dtype out_dtype;
  int64_t m, n, k;  // m and n are positive; k may be 0
  Matrix x, weight;
  Scales x_scale, weight_scale;  // their data is null unless the operands are FP8
  ScaleBlock scale_block;  // of an e4m3 weight, if it has block scales. x's then have one row and the same columns.
  const void* bias;
  void* out;  // contiguous [m, n]
  bool fast_accum;
};

FDOPS_API Shape output_shape(const fdops_tensor& x, const fdops_tensor& weight);

FDOPS_API GemmProblem check(const fdops_fp8_gemm_params& params, Arguments& arguments);
FDOPS_API GemmProblem check(const fdops_linear_params& params, Arguments& arguments);
// There is none: a scale only multiplies, so any value has a meaning.
inline GemmProblem check_metadata(GemmProblem problem, HostReader&, const Settings&) { return problem; }

// The CPU's is also enough for a problem of the same formats and layout with a smaller m, n or k, or with fewer
// threads.
int64_t scratch_bytes(const GemmProblem& problem, const cpu::Context& context);
int64_t scratch_bytes(const GemmProblem& problem, const cuda::Context& context);
void run(const GemmProblem& problem, const cpu::Context& context, void* scratch);
void run(const GemmProblem& problem, const cuda::Context& context, void* scratch);
FDOPS_COMPOSED void run(const GemmProblem& problem, const composed::Context& context);

}  // namespace fdops
