// Which form and which kernel serve a sequence of latent attention. These rules follow from counting arithmetic and
// bytes.
#pragma once

#include "ops/attention/cuda/plan.h"
#include "ops/latent_attention/op.h"

namespace fdops::cuda::mla {

using AbsorbedTiling = Tiling<32, 2, false>;
struct HopperAbsorbedTiling : Tiling<64, 2, false> {
  static constexpr bool kLimitsShares = true;
  static constexpr bool kQueuesDecodes = true;
};

// Hopper's kernel copies slabs of 64 dimensions of eight keys, and a tensor map cannot describe an empty tensor.
inline bool suits_hopper(const LatentProblem& problem) {
  const AttentionProblem& p = problem.paged;
  return problem.latent % 64 == 0 && p.block_size % 8 == 0 && problem.rope > 0;
}

// Lays out both lines for the absorbed kernel, which also serves the queue. Returns the number of slots that it needs.
inline int64_t lay_out_absorbed(Job& p, bool on_hopper, int ctas) {
  p.on_hopper = on_hopper;
  const int rows = p.on_hopper ? HopperAbsorbedTiling::kSize : AbsorbedTiling::kSize;
  p.runs_prefill = true;
  p.decode_rows = rows;
  // A slot takes 2 KB, so a line that no sequence can lie on gets none.
  p.decode_line = make_line(ctas, 1, 0, p.heads <= rows ? smaller(most_packed_rows(p), rows) : 0);
  p.usual_decode_rows = p.decode_line.rows;
  p.prefill_line = make_line(ctas, 1, p.decode_line.slots(), most_packed_rows(p) > rows ? rows : 0);
  p.per_wave = Divisor(p.prefill_line.shares);
  return p.decode_line.slots() + p.prefill_line.slots();
}

// Fewer rows would leave most of a tile of dense attention empty, since there no two heads share their keys.
constexpr int kFewestExpandedRows = 64;

// Scratch has room for the K and V of the call's own tokens, and for this much of those that were cached before.
constexpr int64_t kExpandedPrefixBytes = 256 << 20;

// Expanding saves on each pair of a row and a key. It projects every key where absorbing projects every row, so it pays
// for the cached keys. With DeepSeek's sizes and a long prefix, the two meet at 171 rows.
FDOPS_HOST_DEVICE bool is_quicker_expanded(int rows, int length, int latent, int nope_and_value) {
  const float pairs = rows * (length - 0.5f * rows);
  const float saved = pairs * static_cast<float>(2 * latent - nope_and_value);
  const float spent = static_cast<float>(length - rows) * static_cast<float>(latent * nope_and_value);
  return rows >= kFewestExpandedRows && saved > spent;
}

// How many keys a call can expand. The sequences that find no room are absorbed.
inline int expansion_capacity(const LatentProblem& problem) {
  const AttentionProblem& p = problem.paged;
  const int most_rows = std::min(p.max_query_len, p.tokens);
  if (!is_quicker_expanded(most_rows, most_rows, problem.latent, problem.nope + problem.value)) return 0;
  const int64_t key_bytes = 2 * (int64_t{p.heads} * (problem.nope + problem.rope + problem.value) + problem.latent);
  const int64_t sequences = std::min(p.batch, p.tokens / kFewestExpandedRows);
  const int64_t in_tables = sequences * p.max_blocks * p.block_size;
  return static_cast<int>(std::min({in_tables, p.tokens + kExpandedPrefixBytes / key_bytes, kMaxContext}));
}

}  // namespace fdops::cuda::mla
