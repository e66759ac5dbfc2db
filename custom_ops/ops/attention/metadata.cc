// The checks of an attention call that read its tensors.
#include <tuple>
#include <vector>

#include "ops/attention/checks.h"
#include "ops/attention/sequence.h"
#include "runtime/values.h"

namespace fdops {
namespace {

// A view of the problem's memory.
fdops_tensor tensor_at(const void* data, fdops_dtype dtype, const Shape& shape, const Shape& strides) {
  return view({const_cast<void*>(data), dtype}, shape, strides);
}

// Returns them in host memory.
const int32_t* check_offsets(const char* name, const int32_t* offsets, int batch, int tokens, HostReader& host) {
  offsets = host.read(offsets, batch + 1);
  if (offsets[0] != 0) fail(FDOPS_BAD_VALUE, name, " must start at 0; got ", offsets[0]);
  for (int i = 1; i <= batch; ++i) {
    if (offsets[i] < offsets[i - 1]) {
      fail(FDOPS_BAD_VALUE, name, " must not decrease; got ", offsets[i - 1], " then ", offsets[i], " at index ", i);
    }
    if (offsets[i] > tokens) {
      fail(FDOPS_BAD_VALUE, name, "[", i, "] must be at most the number of tokens, ", tokens, "; got ", offsets[i]);
    }
  }
  return offsets;
}

void check_sequence(const AttentionProblem& p, int index) {
  const Sequence s(p, index);
  if (s.rows == 0) return;
  if (s.rows > p.max_query_len) {
    fail(FDOPS_BAD_VALUE, "sequence ", index, " must have at most max_query_len=", p.max_query_len, " rows; got ",
         s.rows, " by query_offsets");
  }
  if (s.slot < 0 || s.slot >= p.table_rows) {
    fail(FDOPS_BAD_VALUE, "the slot of sequence ", index, " must be a row of block_tables, 0 to ", p.table_rows - 1,
         "; got ", s.slot);
  }
  if (s.length < s.rows) {
    fail(FDOPS_BAD_VALUE, "kv_lens[", index, "] counts this step's tokens, so it must be at least ", s.rows, "; got ",
         s.length);
  }
  if (s.length > p.max_blocks * p.block_size) {
    fail(FDOPS_BAD_VALUE, "kv_lens[", index, "] must be at most ", p.max_blocks * p.block_size, ", what block_tables' ",
         p.max_blocks, " blocks of ", p.block_size, " hold; got ", s.length);
  }
  if (p.rope.cos && !p.positions.data && s.length > p.rope.positions) {
    fail(FDOPS_BAD_VALUE, "kv_lens[", index, "] must be at most rope_table's ", p.rope.positions, " positions; got ",
         s.length);
  }
  for (int column = s.first_key(0) / p.block_size; column <= (s.length - 1) / p.block_size; ++column) {
    if (s.block(column) >= 0 && s.block(column) < p.blocks) continue;
    fail(FDOPS_BAD_VALUE, "block_tables[", s.slot, ", ", column, "] must be a block of the caches, 0 to ", p.blocks - 1,
         "; got ", s.block(column));
  }
}

// A new token's place in the caches.
struct Write {
  int block, slot, sequence;
  bool operator<(const Write& other) const {
    return std::tie(block, slot, sequence) < std::tie(other.block, other.slot, other.sequence);
  }
};

std::vector<Write> sorted_writes(const AttentionProblem& p) {
  std::vector<Write> writes;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s(p, index);
    for (int key = s.cached(); key < s.length; ++key) {
      writes.push_back({s.block(key / p.block_size), key % p.block_size, index});
    }
  }
  std::sort(writes.begin(), writes.end());
  return writes;
}

void check_writes_are_distinct(const std::vector<Write>& writes) {
  for (size_t i = 1; i < writes.size(); ++i) {
    const Write& first = writes[i - 1];
    const Write& second = writes[i];
    if (first.block != second.block || first.slot != second.slot) continue;
    fail(FDOPS_BAD_VALUE, "block_tables must give each new token its own cache slot; got sequences ", first.sequence,
         " and ", second.sequence, " both writing slot ", first.slot, " of block ", first.block);
  }
}

// With max_query_len=1 a GPU writes the new tokens while it attends, so a sequence cannot read another's.
void check_no_write_is_shared(const AttentionProblem& p, const std::vector<Write>& writes) {
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s(p, index);
    if (s.rows == 0) continue;
    for (int column = s.first_key(0) / p.block_size; column * p.block_size < s.length; ++column) {
      const int block = s.block(column);
      auto write = std::lower_bound(writes.begin(), writes.end(), Write{block, 0, 0});
      for (; write != writes.end() && write->block == block; ++write) {
        const int key = column * p.block_size + write->slot;
        if (key < s.first_key(0) || key >= s.cached()) continue;
        fail(FDOPS_BAD_VALUE, "with max_query_len=1, shared tokens must come from an earlier step; got sequence ",
             index, " reading slot ", write->slot, " of block ", block, ", which sequence ", write->sequence,
             " writes now");
      }
    }
  }
}

}  // namespace

void require_finite_for_cache(const char* name, const void* data, fdops_dtype dtype, const Shape& shape,
                              const Shape& strides, HostReader& host) {
  require_finite("what goes into an 8-bit cache", name, tensor_at(data, dtype, shape, strides), host);
}

void require_finite_for_cache(const char* name, NormWeight weight, int size, fdops_dtype activations,
                              HostReader& host) {
  if (!weight.data) return;
  const fdops_dtype dtype = weight.is_float32 ? FDOPS_FLOAT32 : activations;
  require_finite_for_cache(name, weight.data, dtype, {size}, {1}, host);
}

AttentionProblem check_batch_metadata(AttentionProblem p, HostReader& host, const Settings& settings) {
  const fdops_tensor tables = tensor_at(p.block_tables, FDOPS_INT32, {p.table_rows, p.max_blocks}, {p.table_stride, 1});
  p.block_tables = static_cast<const int32_t*>(host.read(tables).data);
  p.query_offsets = check_offsets("query_offsets", p.query_offsets, p.batch, p.tokens, host);
  p.kv_lens = host.read(p.kv_lens, p.batch);
  p.slots = host.read(p.slots, p.batch);

  for (int index = 0; index < p.batch; ++index) check_sequence(p, index);
  const int live_tokens = p.query_offsets[p.batch];
  if (live_tokens == 0) return p;
  if (p.positions.data) p.positions = require_in_table(p.positions, live_tokens, p.rope, host);

  if (settings.check) {
    const std::vector<Write> writes = sorted_writes(p);
    check_writes_are_distinct(writes);
    if (p.max_query_len == 1) check_no_write_is_shared(p, writes);
  }
  return p;
}

AttentionProblem check_metadata(AttentionProblem p, HostReader& host, const Settings& settings) {
  if (p.key_offsets) {
    p.query_offsets = check_offsets("query_offsets", p.query_offsets, p.batch, p.tokens, host);
    p.key_offsets = check_offsets("key_offsets", p.key_offsets, p.batch, p.key_tokens, host);
    return p;
  }
  p = check_batch_metadata(p, host, settings);
  if (p.query_offsets[p.batch] == 0) return p;
  require_usable_scales("k_scale", p.k_scale, p.kv_heads, host);
  require_usable_scales("v_scale", p.v_scale, p.kv_heads, host);
  if (settings.check && p.cache_dtype != p.dtype) {
    const Shape shape{p.query_offsets[p.batch], p.kv_heads, p.head_dim};
    require_finite_for_cache("k", p.k.data, p.dtype, shape, {p.k.token_stride, p.k.head_stride, 1}, host);
    require_finite_for_cache("v", p.v.data, p.dtype, shape, {p.v.token_stride, p.v.head_stride, 1}, host);
    require_finite_for_cache("k_norm", p.k_norm, p.head_dim, p.dtype, host);
  }
  return p;
}

}  // namespace fdops
