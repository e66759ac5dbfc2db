#include "paddle/run.h"

#include <cstring>
#include <exception>

#include "paddle/device.h"
#include "xpu/target.h"

namespace fdops::ops {
namespace {

void check(fdops_status status) {
  if (status.code == FDOPS_OK) return;
  const char* after_name = std::strstr(status.message, ": ");
  fail(static_cast<fdops_code>(status.code), after_name ? after_name + 2 : status.message);
}

// Paddle reuses the memory only for later work on the same stream.
struct Scratch {
  const phi::Place& place;
  Tensor memory;
  std::exception_ptr failure;

  static void* provide(void* context, int64_t bytes) noexcept {
    auto& scratch = *static_cast<Scratch*>(context);
    try {
      scratch.memory = allocate({bytes}, DataType::UINT8, scratch.place);
      return scratch.memory.data();
    } catch (...) {
      scratch.failure = std::current_exception();
      return nullptr;
    }
  }
};

template <auto kEntry, typename Params>
void call(Params& params, const phi::Place& place) {
  params.struct_size = sizeof params;
  const DeviceScope device(place);
  if (composed::serves(place)) return composed::run(params, place);
  Scratch scratch{place};
  if constexpr (kHasScratch<Params>) params.scratch = {nullptr, 0, Scratch::provide, &scratch};
  const fdops_status status = kEntry(&params, device.stream());
  if (scratch.failure) std::rethrow_exception(scratch.failure);
  check(status);
}

}  // namespace

void run(fdops_paged_attention_params& params, const phi::Place& place) { call<fdops_paged_attention>(params, place); }
void run(fdops_rope_params& params, const phi::Place& place) { call<fdops_rope>(params, place); }
void run(fdops_quantize_fp8_params& params, const phi::Place& place) { call<fdops_quantize_fp8>(params, place); }
void run(fdops_rms_norm_fp8_params& params, const phi::Place& place) { call<fdops_rms_norm_fp8>(params, place); }
void run(fdops_swiglu_fp8_params& params, const phi::Place& place) { call<fdops_swiglu_fp8>(params, place); }
void run(fdops_fp8_gemm_params& params, const phi::Place& place) { call<fdops_fp8_gemm>(params, place); }

}  // namespace fdops::ops
