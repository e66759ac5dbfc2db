#include "cpu/kernels.h"

namespace fdops::cpu {

[[noreturn]] static void missing() { fail(FDOPS_UNSUPPORTED, "this build has no CPU kernels"); }

Context choose_context(const Settings&) { return {Backend::kScalar, 1}; }
int64_t attention_scratch_bytes(const AttentionProblem&, const Context&) { return 0; }
void attention(const AttentionProblem&, const Context&, void*) { missing(); }
int64_t gemm_scratch_bytes(const GemmProblem&, const Context&) { return 0; }
void gemm(const GemmProblem&, const Context&, void*) { missing(); }
void rope(const RopeProblem&, const Context&) { missing(); }
void quantize(const QuantizeProblem&, const Context&) { missing(); }

}  // namespace fdops::cpu
