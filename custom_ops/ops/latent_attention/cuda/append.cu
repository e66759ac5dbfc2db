// Normalises and rotates kv into the cache, and rotates Q into scratch, for the form that each token's sequence takes.
// A warp takes one token's kv, or a few heads of its Q. The first CTA plans the absorbed kernel's work instead, and a
// few more may prefetch.
#include "ops/attention/cuda/head_slice.cuh"
#include "ops/attention/cuda/prefetch.cuh"
#include "ops/latent_attention/cuda/launches.cuh"

namespace fdops::cuda::mla {
namespace {

constexpr int kWarps = kPlannerThreads / 32;
constexpr int kWarpHeads = 4;

FDOPS_HOST_DEVICE int warps_per_token(const Job& p) { return 1 + ceil_div(p.heads, kWarpHeads); }

__device__ __forceinline__ void plan(const Job& p) {
  plan_work<HopperAbsorbedTiling>(p, [&](int list) { write_list<AbsorbedTiling>(p, list); });
}

// A lane rotates one pair. With no table that is a copy, and a position outside the table gives NaN.
class LanesPair {
 public:
  __device__ LanesPair(const Job& p, const Sequence& s, int token, int rope) {
    const int pair = threadIdx.x % 32;
    first_ = p.rope.interleaved ? 2 * pair : pair;
    second_ = first_ + (p.rope.interleaved ? 1 : rope / 2);
    exists_ = 2 * pair < rope;
    if (!exists_ || !p.rope.cos) return;
    const RopeRow row(p, s, token - s.first_row);
    const int64_t angle = row.offset + pair * p.rope.pair_stride;
    cos_ = row.in_table ? p.rope.cos[angle] : NAN;
    sin_ = p.rope.sin[angle];
  }

  template <typename T>
  __device__ float2 load(const T* x) const {
    return exists_ ? float2{static_cast<float>(x[first_]), static_cast<float>(x[second_])} : float2{};
  }

  // Calls store(dim, value) for both of the pair's dimensions.
  template <typename Store>
  __device__ void rotate(float2 pair, Store store) const {
    if (!exists_) return;
    store(first_, fmaf(pair.x, cos_, -__fmul_rn(pair.y, sin_)));
    store(second_, fmaf(pair.y, cos_, __fmul_rn(pair.x, sin_)));
  }

 private:
  int first_, second_;
  bool exists_;
  float cos_ = 1;
  float sin_ = 0;
};

template <typename T, typename Cache>
__device__ void write_token(const Job& p, const Sequence& s, int token, const LanesPair& pair) {
  // The latent is a head of its own, of which nothing is rotated.
  Job of_latent = p;
  of_latent.head_dim = p.value_dim;
  of_latent.rope = {};
  HeadSlice<T, kMaxLatent> slice(of_latent);
  const T* kv = head_of<T>(p.k, token, 0);
  slice.fetch_head(of_latent, kv);
  const float2 unrotated = pair.load(kv + p.value_dim);
  const int key = s.key_of(token - s.first_row);
  const int block = s.table(p)[key / p.per_block];
  const float scale = sizeof(Cache) == 1 ? p.k_scale[0] : 1;
  slice.prepare(of_latent, p.k_norm);

  const int64_t row = cache_row(p, block, 0, key % p.per_block);
  if (row < 0) return;
  Cache* cached = static_cast<Cache*>(p.key_cache) + row * p.head_dim;
  if (slice.dim(0) < p.value_dim) {
    auto* to = reinterpret_cast<uint4*>(cached + slice.dim(0));
    if constexpr (sizeof(Cache) == 1) {
      const auto four = [&, x = slice.x](int i) {
        return __nv_fp8x4_e4m3(float4{x[i] / scale, x[i + 1] / scale, x[i + 2] / scale, x[i + 3] / scale}).__x;
      };
      *to = {four(0), four(4), four(8), four(12)};  // which saturates
    } else {
      to[0] = slice.template pack<T>(0);
      to[1] = slice.template pack<T>(1);
    }
  }
  pair.rotate(unrotated, [&](int dim, float value) { cached[p.value_dim + dim] = Cache(value / scale); });
}

// The absorbed form needs only the rotated part here. The expanded form needs each head whole.
template <typename T>
__device__ void write_queries(const Job& p, const LatentJob& call, int token, int first_head, bool is_expanded,
                              const LanesPair& pair) {
  const int lane_dim = threadIdx.x % 32 * 8;
  const bool copies = is_expanded && lane_dim < call.nope;
  float2 unrotated[kWarpHeads];
  uint4 chunks[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const T* q = head_of<T>(p.q, token, min(first_head + i, p.heads - 1));
    unrotated[i] = pair.load(q + call.nope);
    chunks[i] = copies ? load_chunk(p, q + lane_dim) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    if (first_head + i >= p.heads) return;
    const int64_t row = token * p.heads + first_head + i;
    uint16_t* whole = call.expanded.q + row * (call.nope + call.rope);
    if (copies) *reinterpret_cast<uint4*>(whole + call.rope + lane_dim) = chunks[i];
    T* rotated = reinterpret_cast<T*>(is_expanded ? whole : call.absorbed.ropes + row * call.rope);
    pair.rotate(unrotated[i], [&](int dim, float value) { rotated[dim] = T(value); });
  }
}

// They follow from the token alone, so they can be on their way while its sequence is looked up.
template <typename T>
__device__ void prefetch_inputs(const Job& p, const LatentJob& call, int token, int part) {
  const int lane = threadIdx.x % 32;
  if (part == 0 && 16 * lane < p.head_dim) prefetch_to_l1(head_of<T>(p.k, token, 0) + 16 * lane);
  const int head = (part - 1) * kWarpHeads + lane / 4;
  if (part > 0 && lane < 4 * kWarpHeads && head < p.heads && lane % 4 * 16 < call.rope) {
    prefetch_to_l1(head_of<T>(p.q, token, head) + call.nope + lane % 4 * 16);
  }
}

// As owner_of, but each of the warp's trips to memory narrows the batch down 32-fold.
__device__ Sequence warps_owner_of(const Job& p, int token) {
  int first = 0;
#pragma unroll 1
  for (int count = p.batch; count > 1;) {
    const int stride = ceil_div<unsigned>(count, 32);
    const int own = threadIdx.x % 32 * stride;
    const bool begins_before = own == 0 || (own < count && p.query_offsets[first + own] <= token);
    if (own < count) prefetch_to_l1(p.kv_lens + first + own);
    const int skipped = (31 - __clz(__ballot_sync(kAllLanes, begins_before))) * stride;
    first += skipped;
    count = min(stride, count - skipped);
  }
  return if_it_owns(read_sequence(p, first), token);
}

// Memory would idle until the absorbed kernel starts. These CTAs do not wait for the kernel before.
struct Prefetch {
  static constexpr int kBytes = 20 << 20;  // tuned on an H100

  int ctas;
  NextWeights weights;
  float key_bytes;

  Prefetch(const LatentJob& call, const NextWeights& weights)
      : ctas(call.expanded.capacity == 0 ? prefetch_ctas(call.job) : 0),
        weights(weights),
        key_bytes(kBytes - static_cast<float>(call.job.heads) * weights.bytes) {}

  __device__ void run(const Job& p, int cta) const {
    let_next_kernel_start();
    weights.prefetch(p.heads, cta, ctas, threadIdx.x / 32);
    if (key_bytes > 0) prefetch_keys(p, cta, key_bytes);
  }
};

template <typename T, typename Cache>
__global__ void __launch_bounds__(32 * kWarps, 3)
    append(const __grid_constant__ LatentJob call, const __grid_constant__ Prefetch prefetch) {
  if (blockIdx.x == 0) return plan(specialized<Variant::kLatent>(call.job));
  const int cta = blockIdx.x - 1;
  if (cta < prefetch.ctas) return prefetch.run(specialized<Variant::kLatent>(call.job), cta);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Job p = with_all_sequences(call);
  const unsigned warp = (cta - prefetch.ctas) * kWarps + threadIdx.x / 32;
  const int token = warp / warps_per_token(p);
  const int part = warp % warps_per_token(p);
  if (token >= p.tokens) return;
  prefetch_inputs<T>(p, call, token, part);
  const Sequence s = p.batch > 0 ? warps_owner_of(p, token) : Sequence{};
  const bool expands = call.expanded.capacity > 0;
  const bool is_expanded = expands && s.valid && call.expanded.has_sequence[s.index];
  if (expands && part == 0 && threadIdx.x % 32 == 0) call.expanded.has_token[token] = is_expanded;
  if (!s.valid) return;

  const LanesPair pair(p, s, token, call.rope);
  if (part == 0) return write_token<T, Cache>(p, s, token, pair);
  write_queries<T>(p, call, token, (part - 1) * kWarpHeads, is_expanded, pair);
}

}  // namespace

void launch_append(const LatentJob& call, const NextWeights& key_weights, const Context& context) {
  const Prefetch prefetch(call, key_weights);
  const int64_t warps = int64_t{call.job.tokens} * warps_per_token(call.job);
  const dim3 grid(1 + prefetch.ctas + ceil_div<int64_t>(warps, kWarps));
  with_latent_types(call.job, [&](auto activation, auto stored) {
    launch(append<decltype(activation), decltype(stored)>, {grid, 32 * kWarps, planner_shared_bytes(call.job)}, context,
           call, prefetch);
  });
}

}  // namespace fdops::cuda::mla
