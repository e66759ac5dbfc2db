// Rotary position embedding: each pair (a, b) of a head becomes (a cos - b sin, b cos + a sin).
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

struct Positions {
  const void* data;
  bool is_int64;
  FDOPS_HOST_DEVICE int64_t operator[](int64_t token) const {
    return is_int64 ? static_cast<const int64_t*>(data)[token] : static_cast<const int32_t*>(data)[token];
  }
};

// Pair i at position p has its cosine at cos[slot * slot_stride + p * position_stride + i * pair_stride].
struct RopeTable {
  const float* cos;  // null: no rotation, and rotary_dim is 0
  const float* sin;
  int64_t slot_stride;  // 0 when all sequences share one table
  int64_t position_stride;
  int64_t pair_stride;
  int64_t positions;
  int rotary_dim;  // even, at most head_dim
  bool interleaved;
};

struct RopeProblem {
  fdops_dtype dtype;
  int64_t tokens, heads, head_dim;
  const void* x;
  void* out;                             // x itself with the same strides, or memory apart from it
  int64_t x_strides[3], out_strides[3];  // 0 for an axis of one element
  Positions positions;
  RopeTable table;  // pair_stride is 1
  bool inverse;
};

inline TensorType output_type(const fdops_rope_params& params) { return type_of(params.x); }

FDOPS_API RopeProblem check(const fdops_rope_params& params, Arguments& arguments);
FDOPS_API RopeProblem check_metadata(RopeProblem problem, HostReader& host, const Settings& settings);

void run(const RopeProblem& problem, const cpu::Context& context);
void run(const RopeProblem& problem, const cuda::Context& context);
FDOPS_COMPOSED void run(const RopeProblem& problem, const composed::Context& context);

// The same checks, for ops that have RoPE fused in. A table of four axes has one table per slot.
RopeTable check_rope_table(const Argument& table, int highest_rank, int64_t head_dim, bool interleaved);
Positions check_positions(const Argument& positions, int64_t tokens);
// Returns them in host memory.
Positions require_in_table(Positions positions, int64_t tokens, const RopeTable& table, HostReader& host);

}  // namespace fdops
