// paged_attention's query_offsets and kv_lens, from a server's counts of new and cached tokens in each slot.
//
// No count is refused here. A bad one gives offsets that decrease, or a length that is too short or too long, and
// paged_attention treats those as any other bad metadata. Sums saturate, so that none wraps round to a good value.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

struct SlotLengthsProblem {
  int slots;
  int counted_slots;  // the length of `rows`; later slots have no rows
  const int32_t* rows;
  const int32_t* cached;
  int32_t* query_offsets;
  int32_t* kv_lens;

  FDOPS_HOST_DEVICE int64_t rows_of(int slot) const { return slot < counted_slots ? rows[slot] : 0; }

  // `end` is the sum of the rows of all slots up to and including this one.
  FDOPS_HOST_DEVICE void write(int slot, int64_t end) const {
    query_offsets[slot + 1] = saturate(end);
    kv_lens[slot] = saturate(cached[slot] + rows_of(slot));
  }

  static FDOPS_HOST_DEVICE int32_t saturate(int64_t value) {
    return value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : static_cast<int32_t>(value);
  }
};

struct SlotLengthsOutputs {
  TensorType query_offsets, kv_lens;
};

inline SlotLengthsOutputs output_types(const fdops_slot_lengths_params& params) {
  const int64_t slots = shape_of(params.cached)[0];
  return {{FDOPS_INT32, {slots < 0 ? -1 : slots + 1}}, {FDOPS_INT32, {slots}}};
}

FDOPS_API SlotLengthsProblem check(const fdops_slot_lengths_params& params, Arguments& arguments);
FDOPS_API SlotLengthsProblem check_metadata(SlotLengthsProblem problem, HostReader& host, const Settings& settings);

void run(const SlotLengthsProblem& problem, const cpu::Context& context);
void run(const SlotLengthsProblem& problem, const cuda::Context& context);
FDOPS_COMPOSED void run(const SlotLengthsProblem& problem, const composed::Context& context);

// The CPU's kernel, for a problem that is all in host memory.
FDOPS_API void run_on_host(const SlotLengthsProblem& problem);

}  // namespace fdops
