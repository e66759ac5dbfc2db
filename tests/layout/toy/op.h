// A toy op, which adds its terms to an integer in place. It has what the real ops might hide a need for: no output, no
// float tensor, and integer attributes, more than 32 of them. test_new_op.py builds it.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

// A real op has these in fdops.h, a change to which would recompile everything.
extern "C" {

typedef struct {
  int64_t struct_size;
  fdops_tensor total;  // int64 [1]
  fdops_scratch scratch;
  int64_t terms[40];
  int32_t subtract;
} fdops_toy_params;

FDOPS_API fdops_status fdops_toy(const fdops_toy_params* params, void* stream);
}

namespace fdops {

struct ToyProblem {
  int64_t* total;
  int64_t change;
};

FDOPS_API ToyProblem check(const fdops_toy_params& params, Arguments& arguments);
FDOPS_API ToyProblem check_metadata(ToyProblem problem, HostReader& host, const Settings& settings);

int64_t scratch_bytes(const ToyProblem& problem, const cpu::Context& context);
int64_t scratch_bytes(const ToyProblem& problem, const cuda::Context& context);
void run(const ToyProblem& problem, const cpu::Context& context, void* scratch);
void run(const ToyProblem& problem, const cuda::Context& context, void* scratch);
FDOPS_COMPOSED void run(const ToyProblem& problem, const composed::Context& context);

}  // namespace fdops
