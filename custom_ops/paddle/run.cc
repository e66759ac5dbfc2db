#include "paddle/run.h"

#include <cstring>

#include "paddle/device.h"
#include "xpu/target.h"

namespace fdops::ops {
namespace {

void check(fdops_status status) {
  if (status.code == FDOPS_OK) return;
  const char* after_name = std::strstr(status.message, ": ");
  fail(static_cast<fdops_code>(status.code), after_name ? after_name + 2 : status.message);
}

template <auto kEntry, auto kScratch = nullptr, typename Params>
void call(Params& params, const phi::Place& place) {
  params.struct_size = sizeof params;
  const DeviceScope device(place);
  if (composed::serves(place)) return composed::run(params, place);
  Tensor scratch;  // Paddle reuses its memory only for later work on the same stream
  if constexpr (!std::is_null_pointer_v<decltype(kScratch)>) {
    check(kScratch(&params, &params.scratch.bytes));
    if (params.scratch.bytes > 0) {
      scratch = allocate({params.scratch.bytes}, DataType::UINT8, place);
      params.scratch.data = scratch.data();
    }
  }
  check(kEntry(&params, device.stream()));
}

}  // namespace

void run(fdops_paged_attention_params& params, const phi::Place& place) {
  call<fdops_paged_attention, fdops_paged_attention_scratch>(params, place);
}
void run(fdops_rope_params& params, const phi::Place& place) { call<fdops_rope>(params, place); }
void run(fdops_quantize_fp8_params& params, const phi::Place& place) { call<fdops_quantize_fp8>(params, place); }
void run(fdops_rms_norm_fp8_params& params, const phi::Place& place) { call<fdops_rms_norm_fp8>(params, place); }
void run(fdops_swiglu_fp8_params& params, const phi::Place& place) { call<fdops_swiglu_fp8>(params, place); }
void run(fdops_fp8_gemm_params& params, const phi::Place& place) {
  call<fdops_fp8_gemm, fdops_fp8_gemm_scratch>(params, place);
}

}  // namespace fdops::ops
