// Decode, for tiles of up to 64 packed rows, on every card. It is bound by reading K and V once.
//
// A CTA serves one share of the decode line (schedule.h): a few tiles, the first and the last perhaps in part.
//
// Four warps attend: for up to 16 packed rows they split each step's keys, and for more, the rows. While they start
// their copies, two helper warps stage Q and append the new token. A small batch's time is the length of these chains
// of instructions, at 4 or 5 cycles each.
#include "ops/attention/cuda/key_stream.cuh"
#include "ops/attention/cuda/results.cuh"
#include "ops/attention/cuda/warp_attention.cuh"
#include "ops/attention/cuda/warp_scan.cuh"

namespace fdops::cuda {
namespace {

constexpr int kRows = DecodeTiling::kSize;
constexpr int kKeys = DecodeTiling::kSize;
constexpr int kWarps = 4;
constexpr int kAttenders = 32 * kWarps;
// Wide heads leave no registers for helpers, so there the attenders do that work too.
template <typename C>
constexpr int kHelpers = C::kDim <= 128 ? 64 : 0;
template <typename C>
constexpr int kThreads = kAttenders + kHelpers<C>;

template <typename C>
struct Shared {
  union {
    char ring[KeyStream<C>::kBytes];
    float values[kWarps * 16][C::kDim];  // the warps' results, once the ring is drained
  };
  RowStats stats[kWarps * 16];
  float q_factors[kRows];
  alignas(16) char new_token[2][KeyStream<C>::kRowBytes];  // K and V
  alignas(128) char q[kRows * 2 * C::kDim];                // only as many rows as the call can need are allocated
};

// The helpers write Q and the new token only between a piece's last tile and the next one's first.
template <typename C>
__device__ __forceinline__ void sync_all() {
  meet<1, kThreads<C>>();
}

__device__ __forceinline__ void sync_attenders() { asm volatile("bar.sync 2, %0;" ::"n"(kAttenders) : "memory"); }

__device__ __forceinline__ bool appends(const Job& p, const Piece& piece) {
  return decode_appends(p) && piece.end_key == piece.tile.sequence.length;
}

// The last warp writes the sequence's one new token to the caches, and keeps a copy, since the ring may miss the write.
template <typename C>
__device__ void append_token(const Job& p, const Piece& piece, Shared<C>& shared) {
  if (!appends(p, piece) || threadIdx.x < kThreads<C> - 32) return;
  Sequence s = piece.tile.sequence;
  s.valid = true;
  NewToken<C> token(p, s.first_row, piece.tile.kv_head);
  token.store(p, s, 0, threadIdx.x % 32 < C::kDim / 16, [&](bool is_value, int chunk, auto bits) {
    reinterpret_cast<decltype(bits)*>(shared.new_token[is_value])[chunk] = bits;
  });
}

template <typename C>
__device__ void stage_inputs(const Job& p, const Piece& piece, Shared<C>& shared) {
  constexpr int kStagers = kHelpers<C> ? kHelpers<C> : kAttenders;
  if (p.prepares_decode_queries()) {
    copy_queries<C>(p, piece.tile, threadIdx.x % kStagers, kStagers, shared.q, shared.q_factors);
    commit_copies();
    wait_for_copies<0>();
  } else {
    QueryStager<C> queries(p, piece.tile, threadIdx.x % kStagers, kStagers);
    append_token(p, piece, shared);
    queries.stage(shared.q, shared.q_factors);
  }
  __syncwarp();
}

// Called by the warp that copied the key.
template <typename C>
__device__ void insert_token(const Job& p, char* slot, int key, const char* token) {
  __syncwarp();
  if (const int at = threadIdx.x % 32 * 16; at < KeyStream<C>::kRowBytes) {
    const int left = p.head_dim * static_cast<int>(sizeof(typename C::Cache)) - at;
    auto* to = reinterpret_cast<uint2*>(slot + swizzled<KeyStream<C>::kRowBytes>(key, at / 16));
    if (left > 0) to[0] = *reinterpret_cast<const uint2*>(token + at);
    if (left > 8) to[1] = *reinterpret_cast<const uint2*>(token + at + 8);
  }
}

// Leaves each warp's result in its 16 rows of shared.values and shared.stats.
template <typename C, bool kSplitKeys>
__device__ void attend(const Job& p, const Piece& piece, KeyStream<C>& stream, Shared<C>& shared) {
  const int warp = threadIdx.x / 32, warp_key = kSplitKeys ? 16 * warp : 0;
  WarpAttention<C, 1, kSplitKeys ? 16 : kKeys> attention(p, piece.tile, kSplitKeys ? 0 : 16 * warp);
  const bool has_rows = kSplitKeys || attention.first_row < piece.tile.count;
  const uint32_t warp_ring = shared_address(shared.ring) + warp_key * KeyStream<C>::kRowBytes;

  sync_all<C>();
  for (; !stream.done(); stream.next_tile()) {
    const int last_key = piece.end_key - 1 - stream.tile_key();
    const auto meet = [&](const char* token) {
      return [&, token](int slot) {
        if (appends(p, piece) && last_key / 16 == warp) insert_token<C>(p, shared.ring + slot, last_key, token);
        kSplitKeys ? __syncwarp() : sync_attenders();
      };
    };
    const uint32_t keys = warp_ring + stream.keys(meet(shared.new_token[0]));
    if (has_rows) attention.weigh(shared_address(shared.q), shared.q_factors, keys, stream.tile_key() + warp_key);
    const uint32_t values = warp_ring + stream.values(meet(shared.new_token[1]));
    if (has_rows) attention.accumulate(values);
  }

  sync_all<C>();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowStats stats = attention.softmax[0].total(r);
    if (attention.row(0, r) >= piece.tile.count) continue;
    const int row = 16 * warp + attention.row(0, r) % 16;
    if (threadIdx.x % 4 == 0) shared.stats[row] = stats;
    attention.for_each_pair(0, r, [&](int dim, float a, float b) {
      *reinterpret_cast<float2*>(&shared.values[row][dim ^ row % 4 * 8]) = {a, b};
    });
  }
  sync_attenders();
}

// Merges the warps' results, into the output or into the piece's slots.
template <typename C>
__device__ void write_piece(const Job& p, const Piece& piece, bool split_keys, const Shared<C>& shared) {
  constexpr int kColumns = C::kDim / 4;
  const int dim = threadIdx.x % kColumns * 4;
  const auto read = [&](int row) {
    return PartialRow{shared.stats[row], *reinterpret_cast<const float4*>(&shared.values[row][dim ^ row % 4 * 8])};
  };
#pragma unroll 1
  for (int row = threadIdx.x / kColumns; row < piece.tile.count && dim < p.head_dim; row += kAttenders / kColumns) {
    static_assert(kWarps == 4);
    PartialRow sum =
        split_keys ? PartialRow::merge({read(row), read(row + 16), read(row + 32), read(row + 48)}) : read(row);
    if (piece.slot == kToOutput) {
      sum.write<typename C::T>(p, RowEnd::of(p, piece.tile, row), dim);
    } else {
      sum.store(p, piece.slot + row, dim);
    }
  }
}

template <typename C>
__device__ void serve(const Job& p, const Piece& piece, Shared<C>& shared) {
  KeyStream<C> stream(p, piece.tile, piece.first_key, piece.end_key, shared.ring);
  if constexpr (kHelpers<C> == 0) stage_inputs(p, piece, shared);
  const bool split_keys = piece.tile.count <= 16;
  split_keys ? attend<C, true>(p, piece, stream, shared) : attend<C, false>(p, piece, stream, shared);
  write_piece(p, piece, split_keys, shared);
  sync_attenders();
}

// Asks the L2 cache for the first keys of these steps.
template <typename C>
__device__ void prefetch(const Job& p, const Steps<DecodeTiling>& steps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kPrefetchBytes = 64 << 10;  // tuned on an H100
  constexpr int kSteps = kPrefetchBytes / (2 * KeyStream<C>::kSlotBytes);
  const int row_bytes = p.head_dim * sizeof(typename C::Cache);
  const int first = steps.keys.key(steps.first);
  const int end = steps.keys.key(min(steps.end, steps.first + kSteps));
  const int column = first / p.per_block + threadIdx.x % 32 / 2;
  const int64_t block_key = int64_t{column} * p.block_size;
  if (block_key >= end || row_bytes % 16) return;

  const RowTile& tile = steps.keys.tile;
  const int skipped = larger<int64_t>(first - block_key, 0);
  const int rows = smaller<int64_t>(p.block_size, end - block_key) - skipped;
  const int64_t row = cache_row(p, tile.sequence.table(p)[column], tile.kv_head, skipped);
  const char* from = static_cast<const char*>(threadIdx.x % 2 ? p.value_cache : p.key_cache) + row * row_bytes;
  if (row < 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(rows * row_bytes),
               "l"(evict_first_policy()));
#endif
}

// Their weights are the only inputs of the helpers that the layer before has not left in L2.
__device__ __forceinline__ void prefetch_norms(const Job& p) {
  const void* weights = threadIdx.x % 2 ? p.q_norm.data : p.k_norm.data;
  const int offset = threadIdx.x / 2 * 128;
  if (blockIdx.y == 0 && weights && offset < 2 * p.head_dim) prefetch_to_l2(static_cast<const char*>(weights) + offset);
}

// Waits for the kernel before, unless that is prefill, and finds the CTA's share and its first steps.
//
// Before the wait, one warp finds them too and prefetches their keys, so that memory stays busy from one kernel to the
// next. After append that is final. Otherwise the metadata may still be changing, so it is a guess, which is used for
// nothing else. It is a round of the same loop, so that the real round finds its code in the instruction cache.
template <typename C>
__device__ __forceinline__ Steps<DecodeTiling> start_share(const Job& p, DecodeShare& share) {
  // This warp has the most time to spare if there turns out to be nothing to wait for.
  const bool prefetches = kOnHopper && !p.runs_prefill && threadIdx.x / 32 == kThreads<C> / 32 - 2;
  const bool is_first_kernel = decode_appends(p);
  bool guessing = kOnHopper && is_first_kernel && (prefetches || share.needs_whole_cta(p));
#pragma unroll 1
  for (;; guessing = false) {
    if (is_first_kernel && !guessing) wait_for_previous_kernel();
    const Steps<DecodeTiling> steps = share.start(p, blockIdx.y);
    if (prefetches && (guessing || !is_first_kernel) && !steps.empty()) prefetch<C>(p, steps);
    if (guessing) continue;
    if (!is_first_kernel && !p.runs_prefill) wait_for_previous_kernel();
    return steps;
  }
}

template <typename C>
__global__ void __launch_bounds__(kThreads<C>, 2) decode(const __grid_constant__ Job job) {
  const Job p = specialized<C::kVariant>(job);
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if constexpr (C::kVariant == Variant::kNorms) prefetch_norms(p);
  DecodeShare share;
  Steps<DecodeTiling> steps = start_share<C>(p, share);
  if (!decode_notes_cuts(p)) {
    let_next_kernel_start();
  } else if (threadIdx.x == kThreads<C> - 32) {
    p.decode_cuts[blockIdx.y * gridDim.x + blockIdx.x] = share.cut(p, steps);
    __threadfence();  // finish reads this without waiting
    let_next_kernel_start();
  }
  __syncwarp();

  for (; !steps.empty(); steps = share.next(p)) {
    const Piece piece = share.piece(p, steps);
    if (kHelpers<C> == 0 || threadIdx.x < kAttenders) {
      serve(p, piece, shared);
    } else {
      stage_inputs(p, piece, shared);
      sync_all<C>();  // the attenders may begin
      sync_all<C>();  // they are done with Q and the new token
    }
  }

  // What follows must also follow prefill.
  if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) wait_for_previous_kernel();
}

// Q takes only as many rows as the call can need. The lower bound keeps a third CTA off an SM, where it would fall
// behind.
template <typename C>
int shared_bytes(const Job& p, const Card& card) {
  const int unused_rows = kRows - round_up(smaller(most_packed_rows(p), kRows), 16);
  return larger<int>(sizeof(Shared<C>) - unused_rows * 2 * C::kDim, card.shared_bytes_per_sm / 3);
}

// Many models have norms and no other option. Their usual types get kernels of their own, which save a microsecond.
template <typename Run>
void with_decode_config(const Job& p, Run run) {
  with_config(p, [&](auto config) {
    using C = decltype(config);
    constexpr bool kIsUsual = std::is_same_v<typename C::T, nv_bfloat16> && !std::is_same_v<typename C::Cache, int8_t>;
    if constexpr (C::kVariant == Variant::kOptions && C::kDim == 128 && kIsUsual) {
      if (!p.has_options_besides_norms()) return run(Config<typename C::T, typename C::Cache, 128, Variant::kNorms>{});
    }
    run(config);
  });
}

}  // namespace

int decode_ctas(const Job& p, const Card& card) {
  int ctas = 0;
  with_decode_config(p, [&](auto config) {
    using C = decltype(config);
    ctas = resident_ctas(decode<C>, kThreads<C>, shared_bytes<C>(p, card), card);
  });
  return ctas;
}

void launch_decode(const Job& p, const Context& context) {
  with_decode_config(p, [&](auto config) {
    using C = decltype(config);
    const dim3 grid(p.decode_line.adjacent_heads, p.decode_line.shares);
    launch(decode<C>, {grid, kThreads<C>, shared_bytes<C>(p, context.card)}, context, p);
  });
}

}  // namespace fdops::cuda
