// moe_route: each token's top_k experts, and their weights.
//
// A score is the softmax or the sigmoid of a logit, and an expert's priority is its score plus its bias. The experts
// form equal groups, and a group's priority is the sum of its two highest. The top_k experts of the top_groups groups
// are chosen, highest priority first and ties to the lower id.
#pragma once

#include <cstring>

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

// Every tensor is contiguous.
struct RouteProblem {
  fdops_dtype dtype;       // of the logits
  int64_t tokens;          // positive
  int expert_count;        // from 1 to kMaxExperts
  int groups, top_groups;  // groups divides expert_count
  int top_k;               // at most the experts of top_groups groups
  bool sigmoid, normalize;
  float scale;
  const void* logits;  // [tokens, expert_count]
  const float* bias;   // [expert_count], or null
  float* weights;      // [tokens, top_k]
  int32_t* experts;    // [tokens, top_k]
};

// A priority as an integer of the same order. NaN is the highest, so that it shows in the weights, and kExcluded is
// below every priority. So a choice is always made, whatever the logits.
using Priority = uint32_t;
constexpr Priority kExcluded = 0;

FDOPS_HOST_DEVICE Priority to_priority(float value) {
  if (value != value) return UINT32_MAX;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

FDOPS_HOST_DEVICE float from_priority(Priority priority) {
  const uint32_t bits = priority >> 31 ? priority & 0x7fffffff : ~priority;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Finds a group's priority from those of its experts, in any order. A group of one expert has that expert's.
class GroupPriority {
 public:
  FDOPS_HOST_DEVICE void add(Priority priority) {
    const Priority lower = priority < first_ ? priority : first_;
    if (priority > first_) first_ = priority;
    if (lower > second_) second_ = lower;
  }

  FDOPS_HOST_DEVICE Priority result() const {
    return second_ == kExcluded ? first_ : to_priority(from_priority(first_) + from_priority(second_));
  }

 private:
  Priority first_ = kExcluded;
  Priority second_ = kExcluded;
};

// `total` is the sum of the chosen scores. If they all underflowed, the weights stay 0.
FDOPS_HOST_DEVICE float routing_weight(const RouteProblem& p, float score, float total) {
  return (p.normalize && total != 0 ? score / total : score) * p.scale;
}

FDOPS_API Shape output_shape(const fdops_moe_route_params& params);

FDOPS_API RouteProblem check(const fdops_moe_route_params& params, Arguments& arguments);
// There is none: any logits give valid ids.
inline RouteProblem check_metadata(RouteProblem problem, HostReader&, const Settings&) { return problem; }

void run(const RouteProblem& problem, const cpu::Context& context);
void run(const RouteProblem& problem, const cuda::Context& context);
FDOPS_COMPOSED void run(const RouteProblem& problem, const composed::Context& context);

// The CPU's kernel, for a problem in host memory.
FDOPS_API void run_on_host(const RouteProblem& problem);

}  // namespace fdops
