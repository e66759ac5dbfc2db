// Sampling a token from each row of logits. rule.h says how, for every backend.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

// With this many tokens, a row's weights add up to less than 2^56.
constexpr int64_t kMaxVocabulary = 1 << 24;

// An option that is given for each row, or once for all.
template <typename T>
struct PerRow {
  const T* each;  // null: `all`
  T all;
  FDOPS_HOST_DEVICE T operator[](int64_t row) const { return each ? each[row] : all; }
};

struct SampleProblem {
  fdops_dtype dtype;
  const void* logits;
  int64_t row_stride;  // in elements
  int64_t batch;
  int vocabulary;  // 1 to kMaxVocabulary
  const int64_t* seeds;
  const int32_t* steps;
  PerRow<float> temperature, top_p, min_p;
  PerRow<int32_t> top_k;
  int32_t* out;
};

// The values that the options may have.
FDOPS_HOST_DEVICE bool is_temperature(float value) { return value >= 0 && value <= FLT_MAX; }
FDOPS_HOST_DEVICE bool is_count(int64_t value) { return value >= 0; }
FDOPS_HOST_DEVICE bool is_probability(float value) { return value >= 0 && value <= 1; }

inline TensorType output_type(const fdops_sample_params& params) { return {FDOPS_INT32, {shape_of(params.logits)[0]}}; }

FDOPS_API SampleProblem check(const fdops_sample_params& params, Arguments& arguments);
FDOPS_API SampleProblem check_metadata(SampleProblem problem, HostReader& host, const Settings& settings);

int64_t scratch_bytes(const SampleProblem& problem, const cpu::Context& context);
int64_t scratch_bytes(const SampleProblem& problem, const cuda::Context& context);

void run(const SampleProblem& problem, const cpu::Context& context, void* scratch);
void run(const SampleProblem& problem, const cuda::Context& context, void* scratch);
FDOPS_COMPOSED void run(const SampleProblem& problem, const composed::Context& context);

// The CPU's kernel with scratch of its own, for the composed backend.
FDOPS_API void sample_on_host(const SampleProblem& problem);

}  // namespace fdops
