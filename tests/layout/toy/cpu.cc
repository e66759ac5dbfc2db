#include "ops/toy/op.h"
#include "runtime/values.h"

namespace fdops {

ToyProblem check_metadata(ToyProblem p, HostReader& host, const Settings&) {
  if (*host.read(p.total, 1) < 0) fail(FDOPS_BAD_VALUE, "total must not be negative");
  return p;
}

int64_t scratch_bytes(const ToyProblem&, const cpu::Context&) { return sizeof(int64_t); }

void run(const ToyProblem& p, const cpu::Context&, void* scratch) {
  int64_t& sum = *static_cast<int64_t*>(scratch);
  sum = *p.total + p.change;
  *p.total = sum;
}

}  // namespace fdops
