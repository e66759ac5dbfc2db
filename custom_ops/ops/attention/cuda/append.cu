// The first kernel of a call. A team of lanes takes one token's K and V for one KV head, or a few of its query heads.
//
// It normalises and rotates the new K, and writes K and V into the caches. If the job says so, it prepares Q likewise.
// Before a prefill kernel, the first CTA plans that kernel's work instead, and others check the sequences or prefetch.
//
// In a small call each CTA's last warp rehearses: it does a team's work without waiting for the kernel before, and
// writes nothing. The others then find their code in the instruction cache, which saves them 1 us on an H100.
#include "backends/cuda/widen.cuh"
#include "ops/attention/cuda/head_slice.cuh"
#include "ops/attention/cuda/planner.cuh"
#include "ops/attention/cuda/prefetch.cuh"
#include "ops/attention/cuda/soundness.cuh"

namespace fdops::cuda {
namespace {

constexpr int kThreads = kPlannerThreads;

// Eight values as the nearest e4m3, and what that leaves of them as e4m3 too. Inf leaves NaN.
__device__ __forceinline__ void split_into_bytes(const float* values, uint2& nearest, uint2& rest) {
  uint32_t words[2][2] = {};
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair{values[i], values[i + 1]};
    const uint32_t bytes = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    const float2 rounded = unpack_pair<half>(widen<__nv_fp8_e4m3, 0, 1>(bytes));
    const float2 left{fmaf(pair.x, 0, pair.x - rounded.x), fmaf(pair.y, 0, pair.y - rounded.y)};
    words[0][i / 4] |= bytes << i % 4 * 8;
    words[1][i / 4] |= uint32_t{__nv_cvt_float2_to_fp8x2(left, __NV_SATFINITE, __NV_E4M3)} << i % 4 * 8;
  }
  nearest = {words[0][0], words[0][1]};
  rest = {words[1][0], words[1][1]};
}

// Writes a prepared head of Q over its output. Beside an 8-bit cache, each 16 dimensions are two runs of 16 bytes: the
// two terms of a split Q, or the order of warp_attention.cuh.
template <typename C>
__device__ void store_query(const Job& p, const HeadSlice<typename C::T, C::kDim>& slice, int64_t index, bool writes) {
  uint4* head = static_cast<uint4*>(p.out) + index * (p.head_dim / 8);
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int chunk = slice.chunk[which];
    const bool is_wanted = writes && 8 * chunk < p.head_dim;
    const auto store_runs = [&](uint2 first, uint2 second) {
      uint2* to = reinterpret_cast<uint2*>(head + (chunk & ~1)) + chunk % 2;
      if (is_wanted) to[0] = first, to[2] = second;
    };
    if (C::kQuantized && p.prepares_decode_queries()) {
      const uint4 bits = slice.template pack<half>(which);
      store_runs({bits.x, bits.z}, {bits.y, bits.w});
    } else if constexpr (kSplitsQueries<typename C::T, typename C::Cache>) {
      uint2 nearest, rest;
      split_into_bytes(slice.x + 8 * which, nearest, rest);
      store_runs(nearest, rest);
    } else if (is_wanted) {
      head[chunk] = slice.template pack<typename C::Operand>(which);
    }
  }
}

// Past the last head, that one stands in.
template <typename C>
__device__ void prepare_queries(const Job& p, int token, int first_head, int heads, bool writes) {
  using T = typename C::T;
  const auto query = [&](int head) { return head_of<T>(p.q, token, min(head, p.heads - 1)); };
  HeadSlice<T, C::kDim> slice(p);
  slice.fetch_head(p, query(first_head));
  const Sequence s = owner_of(p, token);
  if (s.valid) slice.fetch_angles(p, s, token - s.first_row);

#pragma unroll 1
  for (int head = first_head; head < first_head + heads; ++head) {
    const int64_t index = token * p.heads + head;
    const bool is_wanted = writes && s.valid && head < p.heads;
    const float k_scale = C::kQuantized ? p.k_scale[min(head, p.heads - 1) / p.group] : 1;
    const RawSlice next = head + 1 < first_head + heads ? slice.load(p, query(head + 1)) : RawSlice{};
    slice.prepare(p, p.q_norm);
    slice.head = query(head + 1);
    slice.fetched = next;
    const float factor = slice.template scale_query<C::kQuantized>(p, nan_unless_usable(k_scale));
    if (C::kQuantized && is_wanted && slice.lane == 0) p.q_factors[index] = factor;
    store_query<C>(p, slice, index, is_wanted);
  }
}

template <typename C>
__device__ void append_token(const Job& p, int token, int kv_head, bool writes) {
  NewToken<C> fresh(p, token, kv_head);
  const Sequence s = owner_of(p, token);
  fresh.store(p, s, token - s.first_row, writes, [](bool, int, auto) {});
}

// The grid has the planner, then the CTAs that prefetch, those that check a sequence, those that prepare Q, and those
// that append.
struct Grid {
  int token_ctas, query_ctas;
  int teams_per_cta;    // a warp that this leaves over rehearses
  int heads_each;       // of Q, which share their angles
  Divisor query_teams;  // of a token
  int prefetch_ctas;
};

// As many as leave a thread the registers that it needs. What it spilled would be more bytes than its work has.
template <typename C>
constexpr int kCtasPerSm = C::kVariant == Variant::kPlain ? 4
                           : C::kQuantized                ? 2
                                                          : 3;

template <typename C>
__global__ void __launch_bounds__(kThreads, kCtasPerSm<C>)
    append(const __grid_constant__ Job job, const __grid_constant__ Grid grid) {
  const Job p = specialized<C::kVariant>(job);
  if (p.runs_prefill && blockIdx.x == 0) return plan_prefill(specialized<Variant::kOptions>(job));
  if (const int cta = blockIdx.x - p.runs_prefill; cta < grid.prefetch_ctas) {
    return prefetch_keys(p, cta, kPrefetchBytes);
  }
  // Backwards, which leaves in L2 what prefill reads first.
  const int cta = gridDim.x - 1 - blockIdx.x;
  const int own_team = threadIdx.x / (C::kDim / 16);
  const bool checks = cta >= grid.token_ctas + grid.query_ctas;
  const bool rehearses = own_team >= grid.teams_per_cta && !checks;
  if (!rehearses) {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }
  if (p.batch == 0) return;

  const int team_in_cta = rehearses ? own_team - grid.teams_per_cta : own_team;
  if (checks) {
    const Sequence s = read_sequence(p, cta - grid.token_ctas - grid.query_ctas);
    const bool sound = s.rows == 0 || is_sound<16>(p, s);
    if (threadIdx.x == 0) p.sound[s.index] = sound;
  } else if (cta < grid.token_ctas) {
    const int team = cta * grid.teams_per_cta + team_in_cta;
    const int token = team / p.per_token;
    append_token<C>(p, min(token, p.tokens - 1), team % p.per_token, !rehearses && token < p.tokens);
  } else {
    const int team = (cta - grid.token_ctas) * grid.teams_per_cta + team_in_cta;
    const int token = team / grid.query_teams;
    const int first_head = team % grid.query_teams * grid.heads_each;
    prepare_queries<C>(p, min(token, p.tokens - 1), first_head, grid.heads_each, !rehearses && token < p.tokens);
  }
}

// A small call's time is that of one team, so there each takes one head. Tuned on an H100.
Grid divide_grid(const Job& p, int teams_per_warp, const Card& card) {
  constexpr int kWarps = kThreads / 32;
  const int64_t heads = int64_t{p.tokens} * (p.kv_heads + (p.prepares_queries ? p.heads : 0));
  const int ctas_per_sm = heads / (kWarps * teams_per_warp * card.sms);
  const int heads_each = ctas_per_sm < 2 ? 1 : ctas_per_sm < 8 ? 2 : 4;
  const int teams = (ctas_per_sm < 8 ? kWarps - 1 : kWarps) * teams_per_warp;
  const int query_teams = ceil_div(p.heads, heads_each);
  const int query_ctas = p.prepares_queries ? ceil_div(p.tokens * query_teams, teams) : 0;
  return {
      ceil_div(p.tokens * p.kv_heads, teams), query_ctas, teams, heads_each, Divisor(query_teams), prefetch_ctas(p)};
}

}  // namespace

void launch_append(const Job& p, const Context& context) {
  with_config(p, [&](auto config) {
    using C = decltype(config);
    const Grid grid = divide_grid(p, 32 / (C::kDim / 16), context.card);
    const int ctas = p.runs_prefill + grid.prefetch_ctas + (p.sound ? p.batch : 0) + grid.query_ctas + grid.token_ctas;
    launch(append<C>, {dim3(ctas), kThreads, planner_shared_bytes(p)}, context, p, grid);
  });
}

}  // namespace fdops::cuda
