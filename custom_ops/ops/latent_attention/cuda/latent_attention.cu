// Lays out the scratch of a call, and launches its kernels.
#include "ops/attention/cuda/planner.cuh"
#include "ops/gemm/cuda/grouped.h"
#include "ops/latent_attention/cuda/launches.cuh"
#include "runtime/arena.h"

namespace fdops::cuda::mla {
namespace {

void require_support(const LatentProblem& problem) {
  const AttentionProblem& p = problem.paged;
  require_16_bits("q", p.dtype);
  require_aligned("kv_up", problem.kv_up, 16, " on a GPU");
  require_aligned("cache", p.key_cache, 16, " on a GPU");
  require_aligned("out", p.out, 16, " on a GPU");
}

// Contiguous [tokens, heads, size].
HeadRows contiguous(const void* data, int heads, int size) { return {data, int64_t{heads} * size, size}; }

class Call {
 public:
  Call(const LatentProblem& problem, const Context& context, void* scratch)
      : problem_(problem),
        context_(context),
        call_{Job(problem.paged), problem.latent, problem.rope, problem.nope, problem.value},
        scratch_(scratch) {
    require_support(problem);
    place_absorbed();
    if (const int capacity = expansion_capacity(problem); capacity > 0) place_expanded(capacity);
  }

  int64_t scratch_bytes() const { return scratch_.bytes(); }

  void run() const {
    const bool expands = call_.expanded.capacity > 0;
    if (expands) launch_choose(call_, context_);
    launch_append(call_, next_weights(0, problem_.nope), context_);
    if (expands) attend_expanded();
    attend_absorbed();
  }

 private:
  void place_absorbed() {
    Job& p = call_.job;
    const bool on_hopper = context_.backend == Backend::kSm90 && suits_hopper(problem_);
    place_scratch(p, lay_out_absorbed(p, on_hopper, smaller(context_.card.sms, kPlannerThreads)), scratch_);

    const int64_t rows = int64_t{p.tokens} * p.heads;
    scratch_.take(call_.absorbed.latents, rows * problem_.latent);
    scratch_.take(call_.absorbed.ropes, rows * problem_.rope);
    p.out = call_.absorbed.latents;
  }

  void place_expanded(int capacity) {
    const int64_t heads = call_.job.heads;
    const int key_dim = problem_.nope + problem_.rope;
    Expanded& expanded = call_.expanded;
    expanded.capacity = capacity;
    scratch_.take(expanded.key_offsets, call_.job.batch + 1);
    scratch_.take(expanded.has_sequence, call_.job.batch);
    scratch_.take(expanded.has_token, call_.job.tokens);
    scratch_.take(expanded.q, call_.job.tokens * heads * key_dim);
    scratch_.take(expanded.latents, int64_t{capacity} * problem_.latent);
    scratch_.take(expanded.kv, capacity * heads * call_.expanded_dims());
    expanded.tile_m = grouped_tile_m(expansion_problem(), capacity, context_);
    scratch_.take(expanded.row_tiles, ceil_div(capacity, expanded.tile_m));
    scratch_.take(expanded.row_tile_count, 1);
    scratch_.take(dense_scratch_, fdops::scratch_bytes(dense_problem(), context_));
    call_.job.skipped = expanded.has_sequence;
  }

  // Its output begins after the first head's rotated part, and has gaps for the others.
  GemmProblem expansion_problem() const {
    const Expanded& expanded = call_.expanded;
    const fdops_dtype dtype = problem_.paged.dtype;
    GemmProblem gemm{dtype, dtype, expanded.capacity, problem_.key_row(call_.job.heads), problem_.latent};
    gemm.x = {reinterpret_cast<const uint8_t*>(expanded.latents), 2 * gemm.k, 2};
    gemm.weight = {static_cast<const uint8_t*>(problem_.kv_up), 2 * gemm.k, 2};
    gemm.out = expanded.kv + problem_.rope;
    return gemm;
  }

  // Sequences with no keys get zeros here, which the absorbed form then replaces.
  AttentionProblem dense_problem() const {
    const AttentionProblem& paged = problem_.paged;
    const Expanded& expanded = call_.expanded;
    AttentionProblem p = plain_attention();
    p.dtype = p.cache_dtype = paged.dtype;
    p.tokens = paged.tokens;
    p.key_tokens = expanded.capacity;
    p.batch = paged.batch;
    p.heads = p.kv_heads = paged.heads;
    p.head_dim = problem_.nope + problem_.rope;
    p.value_dim = problem_.value;
    p.q = contiguous(expanded.q, p.heads, p.head_dim);
    p.k = contiguous(expanded.kv, p.heads, call_.expanded_dims());
    p.v = contiguous(expanded.kv + p.head_dim, p.heads, call_.expanded_dims());
    p.query_offsets = paged.query_offsets;
    p.key_offsets = expanded.key_offsets;
    p.scale = paged.scale;
    p.out = paged.out;
    return p;
  }

  // Each head's rows of kv_up, from its row `first` on.
  HeadRows weights(int first) const {
    const int64_t latent = problem_.latent;
    return {static_cast<const uint16_t*>(problem_.kv_up) + first * latent, latent, problem_.key_row(1) * latent};
  }

  NextWeights next_weights(int first, int count) const {
    const HeadRows rows = weights(first);
    return {static_cast<const char*>(rows.data), 2 * rows.head_stride, 2 * count * problem_.latent};
  }

  void attend_expanded() const {
    const Expanded& expanded = call_.expanded;
    const int most_tiles = ceil_div(expanded.capacity, expanded.tile_m);
    RowTiles row_tiles{expanded.row_tiles, expanded.row_tile_count, most_tiles, expanded.tile_m, /*groups=*/1};
    row_tiles.ready_early = true;
    launch_gather(call_, context_);
    grouped_gemm(expansion_problem(), row_tiles, context_, {problem_.nope + problem_.value, problem_.rope});
    fdops::run(dense_problem(), context_, dense_scratch_);
  }

  void attend_absorbed() const {
    const Job& p = call_.job;
    const HeadRows latents = contiguous(call_.absorbed.latents, p.heads, problem_.latent);
    const HeadRows out = contiguous(problem_.paged.out, p.heads, problem_.value);
    const bool* skipped = call_.expanded.has_token;
    launch_projection({p.dtype, p.tokens, p.heads, problem_.nope, problem_.latent, p.q, weights(0),
                       /*transposed=*/false, latents, skipped, /*is_independent=*/true},
                      context_);
#ifdef FDOPS_WITH_SM90
    if (p.on_hopper) launch_absorbed_sm90(call_, next_weights(problem_.nope, problem_.value), context_);
#endif
    if (!p.on_hopper) launch_absorbed_sm80(call_, context_);
    launch_latent_finish(p, context_);
    launch_projection({p.dtype, p.tokens, p.heads, problem_.latent, problem_.value, latents, weights(problem_.nope),
                       /*transposed=*/true, out, skipped},
                      context_);
  }

  const LatentProblem& problem_;
  const Context& context_;
  LatentJob call_;
  Arena scratch_;
  char* dense_scratch_ = nullptr;
};

}  // namespace
}  // namespace fdops::cuda::mla

int64_t fdops::scratch_bytes(const LatentProblem& problem, const cuda::Context& context) {
  return cuda::mla::Call(problem, context, nullptr).scratch_bytes();
}

void fdops::run(const LatentProblem& problem, const cuda::Context& context, void* scratch) {
  cuda::mla::Call(problem, context, scratch).run();
}
