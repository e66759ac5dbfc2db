// Sorts a chunk's slots by expert. chunk.h says how the kernels of moe fit together.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "ops/moe/cuda/prefetch.cuh"

namespace fdops::cuda {
namespace {

constexpr int kDispatchThreads = kMaxExperts;  // one for each expert, and one for each of a CTA's slots

// Thread e is given the rows of expert e, and returns the first of them. The first CTA also lists the row tiles.
__device__ __forceinline__ int place_expert(const MoeChunk& chunk, int rows) {
  using Scan = cub::BlockScan<ExpertCounts, kDispatchThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const auto add = [](ExpertCounts a, ExpertCounts b) {
    return ExpertCounts{a.rows + b.rows, a.row_tiles + b.row_tiles};
  };
  const ExpertCounts mine{rows, ceil_div(rows, chunk.tile_m)};
  ExpertCounts before;
  Scan(storage).ExclusiveScan(mine, before, ExpertCounts{}, add);
  if (blockIdx.x > 0) return before.rows;

  for (int i = 0; i < mine.row_tiles; ++i) {
    const int first = before.rows + i * chunk.tile_m;
    chunk.row_tiles[before.row_tiles + i] = {int(threadIdx.x), first, min(first + chunk.tile_m, before.rows + rows)};
  }
  if (threadIdx.x == kDispatchThreads - 1) *chunk.counts = add(before, mine);
  return before.rows;
}

// A counting sort of the slots by expert. A CTA places only its own tokens, but counts every slot, which takes less
// time than another kernel would. A CTA past the last token only prefetches.
__global__ void __launch_bounds__(kDispatchThreads) dispatch_kernel(const MoeChunk chunk, int tokens_per_cta) {
  __shared__ int earlier[kMaxExperts], later[kMaxExperts];  // each expert's slots before this CTA's, and the others
  __shared__ int next_row[kMaxExperts];
  const MoeProblem& p = chunk.problem;
  const int first_token = blockIdx.x * tokens_per_cta;
  const int tokens = min(tokens_per_cta, int(p.tokens) - first_token);
  const int first_slot = first_token * p.top_k;
  const int thread = threadIdx.x;
  earlier[thread] = 0;
  later[thread] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  prefetch_weights(chunk, p.gate_up, int64_t{2} * p.inner * p.hidden);
  if (tokens <= 0) return;

  // Count.
  const bool has_slot = thread < tokens * p.top_k;
  const int my_expert = has_slot ? local_expert(p, first_slot + thread) : -1;
#pragma unroll 4
  for (int slot = thread; slot < chunk.slots; slot += kDispatchThreads) {
    const int expert = local_expert(p, slot);
    if (expert >= 0) atomicAdd(slot < first_slot ? &earlier[expert] : &later[expert], 1);
  }
  __syncthreads();
  next_row[thread] = place_expert(chunk, earlier[thread] + later[thread]) + earlier[thread];
  __syncthreads();

  // Give each of this CTA's slots a row.
  const int row = my_expert < 0 ? -1 : atomicAdd(&next_row[my_expert], 1);
  if (has_slot) chunk.row_of_slot[first_slot + thread] = row;
  if (row >= 0) chunk.token_of_row[row] = first_token + thread / p.top_k;
}

}  // namespace

void dispatch(const MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  const int tokens_per_cta = std::min(ceil_div<int>(p.tokens, context.card.sms), kDispatchThreads / p.top_k);
  const int ctas = std::max(ceil_div<int>(p.tokens, tokens_per_cta), kWeightPrefetchCtas);
  launch(dispatch_kernel, {dim3(ctas), kDispatchThreads}, context, chunk, tokens_per_cta);
}

}  // namespace fdops::cuda
