// moe: out[t] = sum_j weights[t, j] * down[e] @ (silu(gate[e] @ x[t]) * (up[e] @ x[t])), where
// e = experts[t, j] - first_expert. An e outside [0, expert_count) adds nothing, whatever its weight and x[t] hold.
//
// With e4m3 weights, the input of each product is quantised as by quantize_fp8: by token, or by token and block of
// columns. Gate, up and each expert's output are rounded to x's dtype, and with other weights so is
// silu(gate) * up. The sum over j is taken in float32, in the order of j.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

constexpr int kMaxExperts = 1024;      // also the largest top_k
constexpr int kMaxExpertSize = 65536;  // of hidden and of inner

// One contiguous [rows, K] matrix for each expert.
struct ExpertWeights {
  const uint8_t* data;  // on CUDA, aligned to 16 bytes
  // Null unless the weights are e4m3. For each expert, [rows], or [ceil(rows / block rows), ceil(K / block columns)].
  const float* scales;
};

// Every tensor is contiguous.
struct MoeProblem {
  fdops_dtype dtype;         // of x and out: float16, bfloat16, or float32 on the CPU
  fdops_dtype weight_dtype;  // the same, or e4m3
  int64_t tokens;            // positive
  int top_k, expert_count;   // each from 1 to kMaxExperts
  int hidden, inner;         // positive multiples of 16
  int64_t first_expert;      // from 0 to INT32_MAX
  const void* x;             // [tokens, hidden]
  const float* weights;      // [tokens, top_k]
  const int32_t* experts;    // [tokens, top_k]
  ExpertWeights gate_up;     // [2 * inner, hidden], gate rows first
  ExpertWeights down;        // [hidden, inner]
  ScaleBlock scale_block;    // of e4m3 weights, if they have block scales
  void* out;                 // [tokens, hidden]
};

FDOPS_API Shape output_shape(const fdops_moe_params& params);

FDOPS_API MoeProblem check(const fdops_moe_params& params, Arguments& arguments);
// Nothing is refused, since every id has a meaning. This only brings `weights` and `experts` to the host.
FDOPS_API MoeProblem check_metadata(MoeProblem problem, HostReader& host, const Settings& settings);

int64_t scratch_bytes(const MoeProblem& problem, const cpu::Context& context);
int64_t scratch_bytes(const MoeProblem& problem, const cuda::Context& context);
void run(const MoeProblem& problem, const cpu::Context& context, void* scratch);
void run(const MoeProblem& problem, const cuda::Context& context, void* scratch);
FDOPS_COMPOSED void run(const MoeProblem& problem, const composed::Context& context);

}  // namespace fdops
