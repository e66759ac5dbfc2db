// A call as the CUDA kernels see it: its settings, its sequences, and their tiles of rows.
//
// The query heads that share a KV head are its group. A sequence's packed rows for one KV head run token by token, and
// within a token through the group, so that a tile of packed rows reads K and V once for all of its heads.
#pragma once

#include "backends/cuda/integers.h"
#include "ops/attention/op.h"

namespace fdops::cuda {

constexpr bool is_vector_aligned(uintptr_t bytes) { return bytes % 16 == 0; }

inline bool loads_as_vectors(const HeadRows& rows) {
  return is_vector_aligned(reinterpret_cast<uintptr_t>(rows.data) | 2 * rows.token_stride | 2 * rows.head_stride);
}

inline bool loads_as_vectors(const RopeTable& table) {
  const uintptr_t starts = reinterpret_cast<uintptr_t>(table.cos) | reinterpret_cast<uintptr_t>(table.sin);
  return table.pair_stride == 1 && is_vector_aligned(starts | 4 * table.slot_stride | 4 * table.position_stride);
}

// One row's running maximum of the base-2 logits, and its sum of exp2(logit - maximum).
struct alignas(8) RowStats {
  float maximum = -INFINITY;
  float sum = 0;

  // While a row has seen no key, subtracting its maximum would give NaN.
  FDOPS_HOST_DEVICE float reference() const { return maximum == -INFINITY ? 0 : maximum; }
};

// A slot of scratch holds one row's result over some of its keys. This one stands for the call's own output.
constexpr int kToOutput = -1;

// How one of the two lines of schedule.h is shared out.
struct Line {
  int shares = 0;           // none: the call does not use this line
  int adjacent_heads = 1;   // the CTAs that serve each share, for one KV head each
  uint64_t reciprocal = 0;  // 2^64 / shares, rounded up
  int first_slot = 0;
  int rows = 0;  // the most that one of its tiles has

  FDOPS_HOST_DEVICE int64_t share_size(int64_t total) const { return multiply_high(total + shares - 1, reciprocal); }

  // A CTA leaves two partial results at most: of a tile that began before its share, and of one that goes on after it.
  FDOPS_HOST_DEVICE int slot(int share, int head, bool begins_tile) const {
    return first_slot + ((head * shares + share) * 2 + begins_tile) * rows;
  }
  int slots() const { return 2 * adjacent_heads * shares * rows; }
};

struct Cut;
struct ListEntry;
struct ListHead;

struct Job : AttentionProblem {
  Divisor group;      // heads in a group
  Divisor per_block;  // keys in a block
  Divisor per_token;  // KV heads in a token
  bool vector_qkv;
  bool vector_angles;
  bool rotates_in_slices;  // every 16 dimensions are either eight whole pairs or not rotated at all
  // Without a cache there are no tables. slots then holds each sequence's first token of K and V, and kv_lens its end.
  bool paged;

  // The schedule. The decode kernel, if it runs, serves the decode line. Otherwise the prefill kernel does.
  bool runs_decode = false;
  bool runs_prefill = false;
  bool on_hopper = false;  // which prefill kernel that is
  // Append leaves Q in `out`, normalised, rotated and ready for the tensor cores. It does so for Hopper's prefill, or
  // for a decode kernel that runs alone.
  bool prepares_queries = false;
  int decode_rows = 0;        // a sequence with at most this many packed rows decodes, and any other prefills
  int usual_decode_rows = 0;  // a guess at those of the sequences that are cut
  Line decode_line;
  Line prefill_line;
  Divisor head_groups{1};   // kv_heads / decode_line.adjacent_heads
  Divisor per_wave{1};      // prefill_line.shares
  int l2_keys = INT32_MAX;  // how many keys the L2 cache holds, with all their heads and values

  // With batch_invariant.
  int max_splits = 1;
  bool split_slots_by_token = false;  // else by sequence, whichever takes fewer

  // With share_prefixes.
  bool is_prefix_pass = false;           // each sequence stands for several, and has only the keys that they share
  const int32_t* shared_keys = nullptr;  // [batch]: how many of a sequence's keys that pass has served

  // Scratch.
  int first_row_slot = 0;           // where the slots of the invariant splits or of the prefix pass begin
  float* partial_values = nullptr;  // [slots, value_dim], not yet divided by the sum
  RowStats* partial_stats = nullptr;
  ListHead* list_heads = nullptr;     // [kLists]
  ListEntry* list_entries = nullptr;  // [kLists, batch]
  void* handovers = nullptr;          // [prefill CTAs], on Hopper
  float* q_factors = nullptr;         // [tokens * heads]: what undoes the scaling of prepared Q, with an 8-bit cache
  int32_t* tickets = nullptr;         // how many the queue has handed out
  Cut* cuts = nullptr;                // [prefill CTAs, 2]: what the prefill kernel leaves to be merged, on each line
  Cut* decode_cuts = nullptr;         // [decode CTAs], where decode_notes_cuts
  uint8_t* sound = nullptr;           // [batch]: what append found of is_sound, for finish
  const bool* skipped = nullptr;      // [batch]: the sequences that other kernels serve, in latent attention

  explicit Job(const AttentionProblem& p)
      : AttentionProblem(p),
        group(p.heads / p.kv_heads),
        per_block(p.block_size),
        per_token(p.kv_heads),
        vector_qkv(loads_as_vectors(q) && loads_as_vectors(k) && loads_as_vectors(v)),
        vector_angles(loads_as_vectors(rope)),
        rotates_in_slices(rope.rotary_dim % 16 == 0),
        paged(!key_offsets) {
    max_query_len = smaller(max_query_len, tokens);
    if (paged) return;
    slots = key_offsets;
    kv_lens = key_offsets + 1;
  }

  FDOPS_HOST_DEVICE bool prepares_decode_queries() const { return prepares_queries && !runs_prefill && !shared_keys; }
  FDOPS_HOST_DEVICE int widest_dim() const { return larger(head_dim, value_dim); }

  bool has_options() const { return q_norm.data || k_norm.data || has_options_besides_norms(); }
  bool has_options_besides_norms() const {
    return !vector_qkv || !rotates_in_slices || !causal || window != kMaxContext || softcap != 0 || batch_invariant ||
           share_prefixes || sinks || lse || positions.data;
  }

  // The same job, if it has no options, but the compiler can drop their code. Even unused, that code would cost a short
  // decode a tenth of its time on an H100.
  FDOPS_HOST_DEVICE Job without_options() const {
    Job p = *this;
    p.vector_qkv = p.rotates_in_slices = p.causal = true;
    p.batch_invariant = p.is_prefix_pass = false;
    p.window = kMaxContext;
    p.softcap = 0;
    p.sinks = p.lse = nullptr;
    p.shared_keys = nullptr;
    p.q_norm = p.k_norm = {};
    p.positions = {};
    return p;
  }
};

struct Sequence {
  int first_row, rows;  // always within qkv; no rows if the offsets are bad
  int length;
  int index;      // in the batch
  int table_row;  // of block_tables; without a cache, its first token of K and V
  bool valid;     // it has rows, and its length and table row are good; block ids and positions are still to be checked

  FDOPS_HOST_DEVICE int packed_rows(const Job& p) const { return rows * p.group.value; }
  FDOPS_HOST_DEVICE bool decodes(const Job& p) const { return valid && packed_rows(p) <= p.decode_rows; }
  FDOPS_HOST_DEVICE bool prefills(const Job& p) const { return valid && packed_rows(p) > p.decode_rows; }

  FDOPS_HOST_DEVICE int key_of(int row) const { return length - rows + row; }
  // A row sees the keys from first_key(row) up to, but not including, end_key(row).
  FDOPS_HOST_DEVICE int first_key(const Job& p, int row = 0) const {
    return p.window == kMaxContext ? 0 : larger(key_of(row) - p.window + 1, 0);
  }
  FDOPS_HOST_DEVICE int end_key(const Job& p, int row) const { return p.causal ? key_of(row) + 1 : length; }
  FDOPS_HOST_DEVICE int shared_keys(const Job& p) const { return p.shared_keys ? p.shared_keys[index] : 0; }
  FDOPS_HOST_DEVICE const int32_t* table(const Job& p) const { return p.block_tables + table_row * p.table_stride; }
};

// Without a cache, `length` was read as the end of the keys. Rows that see no key are left out of the sequence.
FDOPS_HOST_DEVICE Sequence with_dense_keys(const Job& p, Sequence s) {
  if (s.table_row < 0 || s.length < s.table_row || s.length > p.key_tokens) return s;
  s.length -= s.table_row;
  const int rows = rows_with_keys(s.rows, s.length, p.causal);
  s.first_row += s.rows - rows;
  s.rows = rows;
  s.valid = rows > 0;
  return s;
}

FDOPS_HOST_DEVICE Sequence read_sequence(const Job& p, int b) {
  const int begin = p.query_offsets[b];
  const int end = p.query_offsets[b + 1];
  Sequence s{begin, 0, p.kv_lens[b], b, p.slots ? p.slots[b] : b, false};
  if (0 <= begin && begin < end && end <= p.tokens) s.rows = end - begin;
  if (!p.paged) return with_dense_keys(p, s);
  if (p.skipped && p.skipped[b]) s.rows = 0;
  const bool rows_fit = p.is_prefix_pass ? s.length > 0 : s.rows <= p.max_query_len && s.rows <= s.length;
  const bool in_block_table = s.length <= p.max_blocks * p.block_size && 0 <= s.table_row && s.table_row < p.table_rows;
  const bool in_rope_table = !p.rope.cos || p.positions.data || s.length <= p.rope.positions;
  s.valid = s.rows > 0 && rows_fit && in_block_table && in_rope_table;
  return s;
}

// The last of `batch` sequences that begins at or before the token, or the first.
FDOPS_HOST_DEVICE int find_sequence(const int32_t* offsets, int batch, int token) {
  int low = 0;
  for (int count = batch; count > 1;) {
    const int step = count / 2;
    if (offsets[low + step] <= token) low += step;
    count -= step;
  }
  return low;
}

FDOPS_HOST_DEVICE Sequence if_it_owns(Sequence s, int token) {
  s.valid &= s.first_row <= token && token < s.first_row + s.rows;
  return s;
}

// Not valid if the token is padding, or if the metadata is bad. The batch is not empty.
FDOPS_HOST_DEVICE Sequence owner_of(const Job& p, int token) {
  return if_it_owns(read_sequence(p, find_sequence(p.query_offsets, p.batch, token)), token);
}

// Packed rows [first, first + count) of one sequence and KV head.
struct RowTile {
  Sequence sequence;
  int kv_head, first, count;

  // Of the tile's row i: its row in the sequence, its head, and its index in [tokens * heads].
  FDOPS_HOST_DEVICE int row(const Job& p, int i) const { return (first + i) / p.group; }
  FDOPS_HOST_DEVICE int head(const Job& p, int i) const { return kv_head * p.group.value + (first + i) % p.group; }
  FDOPS_HOST_DEVICE int output(const Job& p, int i) const {
    return (sequence.first_row + row(p, i)) * p.heads + head(p, i);
  }

  // Where the prefix pass leaves the result of the tile's first row.
  FDOPS_HOST_DEVICE int prefix_slot(const Job& p) const {
    return p.first_row_slot + (kv_head * p.tokens + sequence.first_row) * p.group.value + first;
  }
  // Where the result over all of the tile's keys goes.
  FDOPS_HOST_DEVICE int result_slot(const Job& p) const { return p.is_prefix_pass ? prefix_slot(p) : kToOutput; }
};

FDOPS_HOST_DEVICE bool is_block(const Job& p, int block) { return 0 <= block && block < p.blocks; }

// The row of the caches, seen as [blocks * kv_heads * block_size, head_dim], or -1 for a bad block id.
FDOPS_HOST_DEVICE int cache_row(const Job& p, int block, int kv_head, int in_block) {
  return is_block(p, block) ? (block * p.kv_heads + kv_head) * p.block_size + in_block : -1;
}

}  // namespace fdops::cuda
