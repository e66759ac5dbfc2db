// Plans an attention call, lays out its scratch, and launches its kernels.
#include "ops/attention/cuda/planner.cuh"
#include "ops/attention/cuda/prefixes.cuh"
#include "runtime/arena.h"

namespace fdops::cuda {
namespace {

void require_support(const AttentionProblem& p) {
  require_16_bits(p.key_offsets ? "q" : "qkv", p.dtype);
  require_aligned("out", p.out, 16, " on a GPU");
  if (p.key_offsets) return;
  const int cache_alignment = p.head_dim * element_bytes(p.cache_dtype) % 16 == 0 ? 16 : 8;
  require_aligned("key_cache", p.key_cache, cache_alignment, " on a GPU");
  require_aligned("value_cache", p.value_cache, cache_alignment, " on a GPU");
}

bool suits_hopper(const Job& p) {
  // TMA copies rows of a multiple of 16 bytes, and eight of them at least.
  if (p.paged) return p.head_dim * element_bytes(p.cache_dtype) % 16 == 0 && p.block_size % 8 == 0;
  // Dense Q is copied as it is, so the scale's sign cannot go into it.
  const auto suits_tma = [](int64_t stride) { return 0 < stride && stride < int64_t{1} << 39; };
  return p.vector_qkv && p.scale > 0 && p.key_tokens > 0 && suits_tma(p.k.token_stride) && suits_tma(p.k.head_stride) &&
         suits_tma(p.v.token_stride) && suits_tma(p.v.head_stride);
}

__global__ void __launch_bounds__(kPlannerThreads) plan_dense(const __grid_constant__ Job job) {
  plan_prefill(specialized<Variant::kDense>(job));
}

class Call {
 public:
  Call(const AttentionProblem& problem, const Context& context, void* scratch)
      : p_(problem), context_(context), scratch_(scratch) {
    require_support(problem);
    // A shared key was rotated by one table, and the prefix pass has one table for all of a run's rows.
    p_.share_prefixes &= p_.batch > 1 && p_.rope.slot_stride == 0;
    choose_kernels(p_, context.backend == Backend::kSm90 && suits_hopper(p_));
    p_.prepares_queries = should_prepare_queries(p_);

    const Card& card = context.card;
    int prefill_ctas = 0;
    if (p_.runs_prefill || p_.share_prefixes)
      prefill_ctas = p_.on_hopper ? smaller(card.sms, kPlannerThreads) : prefill_sm80_ctas(p_, card);
    place_scratch(p_, lay_out(p_, p_.runs_decode ? decode_ctas(p_, card) : 0, prefill_ctas), scratch_);
    thin_out_short_decode(p_, card.sms);  // after the scratch, whose size must not depend on the context's
    if (p_.share_prefixes) place_prefixes();
    // Beside the decode kernel, finish has the time to check the sequences itself.
    if (p_.paged && p_.runs_prefill && p_.batch <= kMostCheckedByAppend) scratch_.take(p_.sound, p_.batch);
  }

  int64_t scratch_bytes() const { return scratch_.bytes(); }

  void run() const {
    if (!p_.paged) {
      launch(plan_dense, {1, kPlannerThreads, planner_shared_bytes(p_)}, context_, p_);
      return attend(p_);
    }
    if (!p_.share_prefixes) {
      if (!decode_appends(p_)) launch_append(p_, context_);
      return attend(p_);
    }
    Job appending = p_;
    appending.runs_prefill = false;  // each pass has work lists of its own
    launch_append(appending, context_);
    launch_find_prefixes(p_, prefixes_, context_);
    for (const Job& pass : {prefix_pass(), p_}) {
      if (pass.runs_prefill) launch_plan_prefill(pass, context_);
      attend(pass);
    }
  }

 private:
  void place_prefixes() {
    scratch_.take(prefixes_.common_keys, p_.batch);
    scratch_.take(prefixes_.shared_keys, p_.batch);
    scratch_.take(prefixes_.query_offsets, p_.batch + 1);
    scratch_.take(prefixes_.kv_lens, p_.batch);
    scratch_.take(prefixes_.positions, p_.tokens);
    p_.shared_keys = prefixes_.shared_keys;
  }

  Job prefix_pass() const {
    Job p = p_;
    p.is_prefix_pass = p.runs_prefill = true;
    p.runs_decode = p.causal = false;
    p.decode_rows = 0;
    p.shared_keys = nullptr;
    p.query_offsets = prefixes_.query_offsets;
    p.kv_lens = prefixes_.kv_lens;
    if (p.rope.cos && !p.positions.data) p.positions = {prefixes_.positions, false};
    p.window = kMaxContext;
    return p;
  }

  void attend(const Job& p) const {
#ifdef FDOPS_WITH_SM90
    if (p.runs_prefill && p.on_hopper) launch_prefill_sm90(p, context_);
#endif
    if (p.runs_prefill && !p.on_hopper) launch_prefill_sm80(p, context_);
    if (p.runs_decode) launch_decode(p, context_);
    launch_finish(p, context_);
  }

  Job p_;
  const Context& context_;
  PrefixMetadata prefixes_{};
  Arena scratch_;
};

}  // namespace
}  // namespace fdops::cuda

int64_t fdops::scratch_bytes(const AttentionProblem& problem, const cuda::Context& context) {
  return cuda::Call(problem, context, nullptr).scratch_bytes();
}

void fdops::run(const AttentionProblem& problem, const cuda::Context& context, void* scratch) {
  cuda::Call(problem, context, scratch).run();
}
