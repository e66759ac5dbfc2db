// What the host decides about a call, from shapes alone: which kernels run, their grids, and the layout of scratch.
#pragma once

#include <numeric>

#include "ops/attention/cuda/schedule.h"
#include "runtime/arena.h"

namespace fdops::cuda {

// The most packed rows that a sequence of this call can have.
inline int most_packed_rows(const Job& p) { return p.max_query_len * p.group.value; }

// Hopper's prefill kernel can serve a whole batch, which saves a launch and overlaps decode with prefill.
inline void choose_kernels(Job& p, bool on_hopper) {
  p.on_hopper = on_hopper;
  if (!p.paged) {
    p.runs_prefill = true;
    return;
  }
  const bool all_fit = most_packed_rows(p) <= DecodeTiling::kSize;
  // The two options need each sequence's kernel to follow from that sequence alone.
  if (!on_hopper || p.batch_invariant || p.share_prefixes) {
    p.runs_decode = true;
    p.runs_prefill = !all_fit;
    return;
  }
  // Tuned on an H100. With one row a sequence, the decode kernel also saves the launch of append.
  const int usual_rows = p.head_dim <= 128 || p.max_query_len == 1 ? 16 : 8;
  p.runs_decode = all_fit && int64_t{p.tokens} * p.group.value <= int64_t{usual_rows} * p.batch;
  p.runs_prefill = !p.runs_decode;
}

// Preparing Q in append costs a write and a read of it. The decode kernel would do that work again for each piece of a
// tile. In Hopper's prefill it costs nothing once that is under way, but delays its start, and suits only some calls.
inline bool should_prepare_queries(const Job& p) {
  if (!p.paged) return false;
  if (!p.runs_prefill && !p.share_prefixes) return p.max_query_len > 1 && p.head_dim % 16 == 0;
  if (!p.on_hopper) return false;
  const bool can_transform =
      p.cache_dtype == p.dtype && p.head_dim <= 128 && p.scale > 0 && loads_as_vectors(p.q) && p.rotates_in_slices;
  constexpr int64_t kSmallBytes = 4 << 20;  // tuned on an H100
  return !can_transform || (!p.batch_invariant && int64_t{2} * p.tokens * p.heads * p.head_dim <= kSmallBytes);
}

// Neighbouring CTAs of the decode kernel read the same keys of different KV heads, which lie side by side in memory. On
// an H100 that is 3% faster than each going its own way.
constexpr int adjacent_heads(int kv_heads) {
  int heads = 8;
  while (kv_heads % heads) --heads;
  return heads;
}

// The same for the decode line in Hopper's prefill, as a power of two. It pays where a head's part of a block is no
// multiple of 4 KB, which can take 1.7 times as long to read by itself. Elsewhere it only costs short calls up to 5%.
inline int adjacent_heads_in_prefill(const Job& p, int ctas) {
  constexpr int kManyCtas = 64;
  const int64_t bytes = int64_t{p.block_size} * p.head_dim * element_bytes(p.cache_dtype);
  return p.on_hopper && p.paged && ctas >= kManyCtas && bytes % 4096 != 0 ? std::gcd(p.kv_heads, 4) : 1;
}

inline Line make_line(int ctas, int adjacent_heads, int first_slot, int rows) {
  const int shares = larger(ctas / adjacent_heads, 2);
  return {shares, adjacent_heads, UINT64_MAX / shares + 1, first_slot, rows};
}

// Lays out the lines for grids of the given sizes, which are 0 for a kernel that does not run. Returns the number of
// slots that the call needs.
inline int64_t lay_out(Job& p, int decode_ctas, int prefill_ctas) {
  constexpr int64_t kL2Bytes = 24 << 20;  // that an H100 can serve to every SM
  const int prefill_tile_rows = p.on_hopper ? HopperTiling::kSize : portable_tile_rows(p.widest_dim());
  p.decode_rows = decode_ctas > 0 ? DecodeTiling::kSize : prefill_tile_rows;
  // No line is cut freely under batch_invariant.
  const int decode_slot_rows = p.batch_invariant ? 0 : smaller(p.decode_rows, most_packed_rows(p));
  p.usual_decode_rows = smaller<int64_t>(decode_slot_rows, int64_t{2} * p.tokens * p.group.value / larger(p.batch, 1));
  p.decode_line = decode_ctas > 0
                      ? make_line(decode_ctas, adjacent_heads(p.kv_heads), 0, decode_slot_rows)
                      : make_line(prefill_ctas, adjacent_heads_in_prefill(p, prefill_ctas), 0, decode_slot_rows);
  p.head_groups = Divisor(p.kv_heads / p.decode_line.adjacent_heads);
  if (prefill_ctas > 0) {
    p.prefill_line = make_line(prefill_ctas, 1, p.decode_line.slots(), p.batch_invariant ? 0 : prefill_tile_rows);
    p.per_wave = Divisor(p.prefill_line.shares);
    p.l2_keys = kL2Bytes / (int64_t{2} * p.kv_heads * p.head_dim * element_bytes(p.cache_dtype));
  }
  p.first_row_slot = p.decode_line.slots() + p.prefill_line.slots();

  int64_t row_slots = p.share_prefixes ? p.tokens * p.heads : 0;
  if (p.batch_invariant) {
    p.max_splits = Splits::most(p.kv_heads);
    const int64_t by_token = int64_t{p.tokens} * p.heads * p.max_splits;
    const int64_t by_sequence = int64_t{p.batch} * Splits::kSequenceSlots;
    p.split_slots_by_token = by_token <= by_sequence;
    row_slots = smaller(by_token, by_sequence);
  }
  return p.first_row_slot + row_slots;
}

// Two CTAs of the decode kernel fill an SM. If each would have only a step or two of a few tiles, one is as fast, and
// it leaves room for the next kernels to start. Tuned on an H100.
inline void thin_out_short_decode(Job& p, int sms) {
  const int64_t tiles = int64_t{p.batch} * p.kv_heads;
  const double most_steps = double(tiles) * p.max_blocks * p.block_size / DecodeTiling::kSize;
  if (p.runs_prefill || tiles > 32 || most_steps <= sms || most_steps > 4 * sms) return;
  Line& line = p.decode_line;
  line = make_line(sms, line.adjacent_heads, line.first_slot, line.rows);
}

// Gives the job its scratch, once its lines are laid out.
inline void place_scratch(Job& p, int64_t slots, Arena& scratch) {
  require_at_most("the number of partial results", slots, INT32_MAX);
  scratch.take(p.partial_values, slots * p.value_dim);
  scratch.take(p.partial_stats, slots);
  scratch.take(p.tickets, 1);
  scratch.take(p.list_heads, kLists);
  scratch.take(p.list_entries, p.prefill_line.shares > 0 ? kLists * p.batch : 0);
  p.handovers = scratch.take<char>(p.prefill_line.shares * kHandoverBytes);
  scratch.take(p.decode_cuts, p.decode_line.shares * p.decode_line.adjacent_heads);
  scratch.take(p.q_factors, p.prepares_queries && p.cache_dtype != p.dtype ? p.tokens * p.heads : 0);
  scratch.take(p.cuts, 2 * p.prefill_line.shares);
}

}  // namespace fdops::cuda
