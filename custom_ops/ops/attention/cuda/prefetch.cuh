// Memory would idle while a small call's append runs and the next kernel starts. So a few of append's CTAs ask the L2
// cache for the batch's cached keys, or for an even sample of their blocks.
//
// They do not wait for the kernel before. Metadata that is still changing only makes them fetch the wrong keys.
#pragma once

#include "ops/attention/cuda/planner.cuh"

namespace fdops::cuda {

// Tuned on an H100.
constexpr int kPrefetchCtas = 32;
constexpr int kPrefetchBytes = 6 << 20;

inline int prefetch_ctas(const Job& p) {
  const bool suits = p.on_hopper && p.runs_prefill && 0 < p.batch && p.batch <= kPlannerThreads && p.block_size <= 256;
  return suits ? kPrefetchCtas : 0;
}

// The blocks that hold keys from before the call, from the first that the sequence sees.
__device__ __forceinline__ int cached_blocks(const Job& p, const Sequence& s) {
  if (!s.valid || s.length == s.rows) return 0;
  return (s.length - s.rows - 1) / p.per_block - s.first_key(p) / p.per_block + 1;
}

// The threads are dealt out to the sequences, and a thread takes one KV head of a block at a time. Each sequence starts
// at another CTA, since one SM alone cannot keep memory busy.
__device__ __forceinline__ void prefetch_keys(const Job& p, int cta, float sample_bytes) {
  if (!kLaunchesEarly) return;
  const int batch_bits = ceil_log2(p.batch);
  const int b = threadIdx.x & ((1 << batch_bits) - 1);
  const Sequence s = b < p.batch ? read_sequence(p, b) : Sequence{};
  int64_t blocks = 0;
#pragma unroll 2
  for (int first = 0; first < p.batch; first += 32) blocks += cached_blocks(p, lanes_sequence(p, first));
  const int row_bytes = p.head_dim * element_bytes(p.cache_dtype);
  const bool has_values = p.value_cache != p.key_cache;
  const float bytes = (has_values ? 2.f : 1.f) * sum_across_lanes(blocks) * p.kv_heads * p.block_size * row_bytes;
  const int64_t spacing = max(__float2int_ru(bytes / sample_bytes), 1);

  const int32_t* table = s.table(p) + s.first_key(p) / p.per_block;
#pragma unroll 1
  for (int i = (threadIdx.x >> batch_bits) * kPrefetchCtas + (cta + b) % kPrefetchCtas;;
       i += (blockDim.x >> batch_bits) * kPrefetchCtas) {
    const int64_t column = i / p.per_token * spacing;
    if (column >= cached_blocks(p, s)) return;
    const int64_t row = cache_row(p, table[column], i % p.per_token, 0);
    if (row < 0) continue;
    const auto prefetch = [&](const void* cache) {
      prefetch_to_l2(static_cast<const char*>(cache) + row * row_bytes, p.block_size * row_bytes);
    };
    prefetch(p.key_cache);
    if (has_values) prefetch(p.value_cache);
  }
}

}  // namespace fdops::cuda
