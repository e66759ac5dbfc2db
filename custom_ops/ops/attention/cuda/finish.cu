// The last kernel of a call: merges the tiles that were cut, zeroes the padding, and reports bad metadata as NaN.
//
// Where the kernel before leaves room on an SM, a CTA works out what it has to do while that kernel still runs. It
// waits only when it needs that one's results.
#include "ops/attention/cuda/merge.cuh"
#include "ops/attention/cuda/soundness.cuh"
#include "ops/attention/cuda/warp_scan.cuh"

namespace fdops::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kCtasPerCut = 2;  // of the prefill kernel

__device__ int cta_index() { return blockIdx.y * gridDim.x + blockIdx.x; }
__device__ int cta_count() { return gridDim.y * gridDim.x; }

// Thread `thread` of `threads` does its part in setting every output of the rows to `value`.
template <typename T>
__device__ void fill_rows(const Job& p, int begin, int end, float value, float lse, int thread, int threads) {
  const uint32_t pair = pack_pair<T>(value, value);
  const int64_t row_chunks = int64_t{p.heads} * p.value_dim / 8;
#pragma unroll 1
  for (int64_t i = begin * row_chunks + thread; i < end * row_chunks; i += threads) {
    static_cast<uint4*>(p.out)[i] = {pair, pair, pair, pair};
  }
#pragma unroll 1
  for (int i = begin * p.heads + thread; p.lse && i < end * p.heads; i += threads) p.lse[i] = lse;
}

template <typename T>
__device__ void fill_padding(const Job& p, int live_rows) {
  if (live_rows >= p.tokens) return;
  const int thread = cta_index() * blockDim.x + threadIdx.x;
  fill_rows<T>(p, max(live_rows, 0), p.tokens, 0, -INFINITY, thread, cta_count() * blockDim.x);
}

template <typename T>
__device__ void fill_bad_rows(const Job& p) {
  // After a small decode, the grid's far end has nothing to merge. Otherwise its near end starts first.
  const int first = p.runs_prefill || decode_notes_cuts(p) ? cta_index() : cta_count() - 1 - cta_index();
  if (const int64_t b = first + (threadIdx.x + int64_t{1}) * cta_count(); b < p.batch) {
    prefetch_to_l1(p.query_offsets + b);
    prefetch_to_l1(p.kv_lens + b);
  }
  for (int b = first; b < p.batch; b += cta_count()) {
    const Sequence s = read_sequence(p, b);
    // Dense attention's rows that see no key lie before the sequence, and count as padding.
    if (!p.paged && p.query_offsets[b] < s.first_row) {
      fill_rows<T>(p, p.query_offsets[b], s.first_row, 0, -INFINITY, threadIdx.x, blockDim.x);
    }
    if (s.rows == 0 || is_sound(p, s)) continue;
    wait_for_previous_kernel();
    fill_rows<T>(p, s.first_row, s.first_row + s.rows, NAN, NAN, threadIdx.x, blockDim.x);
  }
}

// A CTA helps with the cuts that one CTA of the prefill kernel continues, on each line, and with one of decode's.
constexpr int kDecodeKernelCut = 2;
constexpr int kCuts = 3;

// The cuts were written down before this kernel was let start. L1 may hold what an earlier call had there.
__device__ void find_cuts(const Job& p, Cut (&cuts)[kCuts]) {
  constexpr int kWords = sizeof(Cut) / 16;
  const int share = cta_index() / kCtasPerCut;
  // The CTAs of a decode share look at the next one.
  const bool has_decode_cut = p.runs_decode && blockIdx.y + 1 < p.decode_line.shares;
  if (threadIdx.x < kCuts * kWords) {
    const uint4* from = nullptr;
    if (threadIdx.x < kDecodeKernelCut * kWords) {
      if (share < p.prefill_line.shares && p.runs_prefill)
        from = reinterpret_cast<uint4*>(p.cuts + 2 * share) + threadIdx.x;
    } else if (has_decode_cut && decode_notes_cuts(p)) {
      from = reinterpret_cast<uint4*>(p.decode_cuts + cta_index() + gridDim.x) + threadIdx.x % kWords;
    }
    reinterpret_cast<uint4*>(cuts)[threadIdx.x] = from ? __ldcg(from) : uint4{};
  }
  if (threadIdx.x < 32 && has_decode_cut && !decode_notes_cuts(p)) {
    DecodeShare next;
    const Cut cut = next.cut(p, next.start_small(p, blockIdx.y + 1));
    __syncwarp();
    if (threadIdx.x == 0) cuts[kDecodeKernelCut] = cut;
  }
}

// The CTAs that find the same tile divide it between their warps. The two lines' cuts begin at opposite ends of a CTA.
template <typename T, bool kLight>
__device__ void merge_cuts(const Job& p, const Cut (&cuts)[kCuts], bool may_be_bad) {
  constexpr int kFirst = kLight ? kDecodeKernelCut : 0;
  unsigned wanted = 0;
#pragma unroll
  for (int i = kFirst; i < kCuts; ++i) wanted |= (cuts[i].tile.count > 0) << i;
#pragma unroll 1
  for (int i = kFirst; i < kCuts && may_be_bad; ++i) {
    if (wanted >> i & 1 && !is_sound(p, cuts[i].tile.sequence)) wanted ^= 1 << i;
  }
  const int warps = blockDim.x / 32;
#pragma unroll 1
  for (; wanted != 0; wanted &= wanted - 1) {
    const int i = kLight ? kDecodeKernelCut : __ffs(wanted) - 1;
    const Cut& cut = cuts[i];
    const int ctas_each = i == kDecodeKernelCut ? 1 : kCtasPerCut;
    const int ctas = (cut.pieces - 1) * ctas_each;
    const int cta = (cut.piece - 1) * ctas_each + (i == kDecodeKernelCut ? 0 : cta_index() % kCtasPerCut);
    const int warp = i == kDecodeList ? warps - 1 - threadIdx.x / 32 : threadIdx.x / 32;
    if constexpr (kLight) {
      merge_items<T, 1, 4>(p, cut, warp * ctas + cta, warps * ctas);
    } else {
      merge_tile<T>(p, cut, warp * ctas + cta, warps * ctas);
    }
  }
}

// With batch_invariant. All of a sequence's rows for one KV head are merged as one tile.
template <typename T>
__device__ void merge_splits(const Job& p) {
  const int ctas = max(cta_count() / min(p.batch, p.tokens) / p.per_token, 1);  // for each tile
  const int runs = ctas * p.kv_heads;                                           // of work in a sequence
  const int64_t all_runs = int64_t{p.batch} * runs;
#pragma unroll 1
  for (int64_t i = cta_index(); i < all_runs; i += cta_count()) {
    const int b = i / runs;
    const int run = i - int64_t{b} * runs;
    const Sequence s = read_sequence(p, b);
    const int splits = s.valid ? Splits::count(p, s) : 1;
    if (splits == 1 || !is_sound(p, s)) continue;
    const RowTile tile{s, run % p.per_token, 0, s.packed_rows(p)};
    const int first_slot = Splits::slot(p, tile, 0);
    const int stride = s.rows * p.heads;
    const Cut cut{tile, splits, 0, first_slot, first_slot + stride, stride};
    merge_tile<T>(p, cut, threadIdx.x / 32 * ctas + run / p.per_token, blockDim.x / 32 * ctas);
  }
}

// kLight is for after the decode kernel alone. Its tiles are small, and CTAs with few registers find room beside it
// sooner.
template <typename T, Variant kVariant, bool kLight>
__global__ void __launch_bounds__(kMaxThreads, kLight ? 4 : 2) finish(const __grid_constant__ Job job) {
  Job p = specialized<kVariant>(job);
  if constexpr (kLight) {
    p.runs_prefill = p.batch_invariant = false;
    p.sound = nullptr;
  }
  __shared__ Cut cuts[kCuts];
  let_next_kernel_start();
  const int live_rows = p.query_offsets[p.batch];  // asked for now, and used last
  bool may_be_bad = !p.sound;
  if (p.sound) {
    static_assert(kMostCheckedByAppend <= 2 * kMaxThreads);
    const auto is_bad = [&](int b) { return b < p.batch && !__ldcg(p.sound + b); };
    may_be_bad = is_bad(threadIdx.x) | is_bad(threadIdx.x + kMaxThreads);
  }
  if (kLight) fill_bad_rows<T>(p);
  if (!p.batch_invariant) find_cuts(p, cuts);
  may_be_bad = __syncthreads_or(may_be_bad) && !p.is_prefix_pass;
  if (may_be_bad && !kLight) fill_bad_rows<T>(p);
  if (!p.batch_invariant) merge_cuts<T, kLight>(p, cuts, may_be_bad);
  if (p.batch_invariant && p.batch > 0) merge_splits<T>(p);
  if (!p.is_prefix_pass) fill_padding<T>(p, live_rows);

  // What follows must also follow the kernel before.
  if (cta_index() == 0) wait_for_previous_kernel();
}

template <Variant kVariant, bool kLight = false>
void launch_variant(const Job& p, const Context& context) {
  const int heads = p.runs_decode ? p.decode_line.adjacent_heads : 1;
  const int prefill_ctas = p.runs_prefill ? kCtasPerCut * p.prefill_line.shares : 0;
  const int shares = larger(p.runs_decode ? p.decode_line.shares : 0, ceil_div(prefill_ctas, heads));
  // A thread for each four dimensions of a tile, if that many can be had.
  const int items = smaller(most_packed_rows(p), DecodeTiling::kSize) << ceil_log2(p.value_dim / 4);
  const unsigned threads = kLight ? clamped(1 << ceil_log2(items), 128, kMaxThreads) : kMaxThreads;
  with_activation(p.dtype, [&](auto activation) {
    launch(finish<decltype(activation), kVariant, kLight>, {dim3(heads, shares), threads}, context, p);
  });
}

template <Variant kVariant>
void launch_paged(const Job& p, const Context& context) {
  p.runs_prefill || p.batch_invariant ? launch_variant<kVariant>(p, context)
                                      : launch_variant<kVariant, true>(p, context);
}

}  // namespace

void launch_finish(const Job& p, const Context& context) {
  if (!p.paged) return launch_variant<Variant::kDense>(p, context);
  p.has_options_besides_norms() ? launch_paged<Variant::kOptions>(p, context)
                                : launch_paged<Variant::kPlain>(p, context);
}

void launch_latent_finish(const Job& p, const Context& context) { launch_variant<Variant::kLatent>(p, context); }

}  // namespace fdops::cuda
