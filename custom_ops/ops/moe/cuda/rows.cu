// The kernels of moe that move rows: dispatch, activate and combine. chunk.h says how they fit together.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/vectors.cuh"
#include "ops/moe/cuda/chunk.h"
#include "ops/rowwise/cuda/spans.cuh"

namespace fdops::cuda {
namespace {

constexpr int kDispatchThreads = kMaxExperts;  // one for each expert, and one for each of a CTA's slots
constexpr int kActivateThreads = 256;
constexpr int kMaxActivateRows = 16;
constexpr int kCombineThreads = 128;
constexpr int kWidth = 8;  // the columns that a thread takes at a time

// x and out are the caller's, and may be aligned to their elements alone.
template <typename T>
__device__ __forceinline__ Vector<T, kWidth> load_unaligned(const T* from) {
  if (is_aligned(from, 16)) return load_vector<kWidth>(from);
  Vector<T, kWidth> vector;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) vector.elements[i] = from[i];
  return vector;
}

template <typename T>
__device__ __forceinline__ void store_unaligned(T* to, const Vector<T, kWidth>& vector) {
  if (is_aligned(to, 16)) return store_vector(to, vector);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) to[i] = vector.elements[i];
}

// Shares out rows among the CTA's warps in segments of 256 columns, and calls `visit(row, column)` in every lane. In a
// row's last segment, the column may be past the end.
template <typename Visit>
__device__ __forceinline__ void for_each_segment(int rows, int columns, Visit visit) {
  const int segments = ceil_div(columns, 32 * kWidth);
  for (int i = threadIdx.x / 32; i < rows * segments; i += blockDim.x / 32) {
    visit(i / segments, (i % segments * 32 + threadIdx.x % 32) * kWidth);
  }
}

// The bits of the largest magnitude among so many neighbouring lanes.
__device__ __forceinline__ uint32_t largest_in_lanes(const float (&values)[kWidth], int lanes) {
  uint32_t largest = rowwise::largest_bits(values);
  for (int step = 1; step < lanes; step *= 2) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
  return largest;
}

// Writes rows of a GEMM's operand in the weights' dtype, quantised if that is e4m3. The whole CTA calls this.
//   compute(row, column, values)   gives kWidth values of one of `rows` rows
//   for_each_copy(row, store)      calls `store` with each row of the operand that gets this one
template <typename T, int kMaxRows, typename Compute, typename ForEachCopy>
__device__ __forceinline__ void write_operand(const MoeChunk& chunk, int rows, int columns, Compute compute,
                                              ForEachCopy for_each_copy) {
  __shared__ uint32_t largest_of_row[kMaxRows];
  const bool quantizes = chunk.problem.weight_dtype == FDOPS_FLOAT8_E4M3;
  const int block = chunk.problem.scale_block.columns;
  const int scales_per_row = block ? ceil_div(columns, block) : 1;

  // A scale for the whole row takes a pass of its own.
  if (quantizes && !block) {
    if (threadIdx.x < rows) largest_of_row[threadIdx.x] = 0;
    __syncthreads();
    for_each_segment(rows, columns, [&](int row, int column) {
      float values[kWidth] = {};
      if (column < columns) compute(row, column, values);
      const uint32_t largest = largest_in_lanes(values, 32);
      if (threadIdx.x % 32 == 0) atomicMax(&largest_of_row[row], largest);
    });
    __syncthreads();
  }

  for_each_segment(rows, columns, [&](int row, int column) {
    float values[kWidth] = {};
    if (column < columns) compute(row, column, values);
    const uint32_t largest = block ? largest_in_lanes(values, block / kWidth) : quantizes ? largest_of_row[row] : 0;
    if (column >= columns) return;
    if (!quantizes) {
      const Vector<T, kWidth> rounded = round_vector<T>(values);
      for_each_copy(
          row, [&](int64_t to) { store_vector(reinterpret_cast<T*>(chunk.operand) + to * columns + column, rounded); });
      return;
    }
    const float scale = fp8_row_scale(__uint_as_float(largest));
    rowwise::divide(values, {1, scale, false}, 1 / scale);
    uint2 bytes;
    rowwise::store_e4m3(reinterpret_cast<uint8_t*>(&bytes), values);
    const int scale_index = block ? column / block : 0;
    for_each_copy(row, [&](int64_t to) {
      *reinterpret_cast<uint2*>(chunk.operand + to * columns + column) = bytes;
      if (column == scale_index * block) chunk.operand_scales[to * scales_per_row + scale_index] = scale;
    });
  });
}

// A slot's expert among this rank's, or -1.
__device__ __forceinline__ int local_expert(const MoeProblem& p, int slot) {
  const int64_t expert = p.experts[slot] - p.first_expert;
  return expert >= 0 && expert < p.expert_count ? expert : -1;
}

// With few rows for each expert the weights set the pace, and memory would idle until the first GEMM starts. So one
// warp of each CTA asks the L2 cache for a part of gate_up, of one of the first slots' experts. Tuned on an H100.
__device__ __forceinline__ void prefetch_weights(const MoeChunk& chunk) {
  constexpr int kSlots = 12;
  constexpr int kLaneBytes = 2560;
  const MoeProblem& p = chunk.problem;
  const int slots = min(chunk.slots, kSlots);
  const int expert = local_expert(p, blockIdx.x % slots);
  const int64_t bytes = int64_t{2} * p.inner * p.hidden * (p.weight_dtype == FDOPS_FLOAT8_E4M3 ? 1 : 2);
  const int first = (blockIdx.x / slots * 32 + threadIdx.x % 32) * kLaneBytes;
  if (expert >= 0 && first + kLaneBytes <= bytes) prefetch_to_l2(p.gate_up.data + expert * bytes + first, kLaneBytes);
}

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

// A counting sort of the slots by expert. A CTA copies only its own tokens, but counts every slot, which takes less
// time than another kernel would. A CTA past the last token only prefetches.
template <typename T>
__global__ void __launch_bounds__(kDispatchThreads) dispatch_kernel(const MoeChunk chunk, int tokens_per_cta) {
  __shared__ int earlier[kMaxExperts], later[kMaxExperts];  // each expert's slots before this CTA's, and the others
  __shared__ int next_row[kMaxExperts];
  __shared__ int row_of_slot[kDispatchThreads];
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

  if (chunk.tile_m < 128 && thread >= kDispatchThreads - 32) prefetch_weights(chunk);
  if (tokens <= 0) return;
  const T* x = static_cast<const T*>(p.x) + int64_t{first_token} * p.hidden;
  if (thread * 64 < tokens * p.hidden) prefetch_to_l1(x + thread * 64);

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
  row_of_slot[thread] = my_expert < 0 ? -1 : atomicAdd(&next_row[my_expert], 1);
  if (has_slot) chunk.row_of_slot[first_slot + thread] = row_of_slot[thread];
  __syncthreads();

  // Copy each token to its rows.
  const auto read = [&](int token, int column, float (&values)[kWidth]) {
    const Vector<T, kWidth> vector = load_unaligned(x + token * p.hidden + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = vector[i];
  };
  write_operand<T, kDispatchThreads>(chunk, tokens, p.hidden, read, [&](int token, auto store) {
    for (int slot = token * p.top_k; slot < (token + 1) * p.top_k; ++slot) {
      if (row_of_slot[slot] >= 0) store(row_of_slot[slot]);
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kActivateThreads) activate_kernel(const MoeChunk chunk, int rows_per_cta) {
  const int inner = chunk.problem.inner;
  const int first_row = blockIdx.x * rows_per_cta;
  const int rows = min(rows_per_cta, chunk.counts->rows - first_row);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (rows <= 0) return;

  const T* product = static_cast<const T*>(chunk.product) + int64_t{first_row} * 2 * inner;
  const auto swiglu = [&](int row, int column, float (&values)[kWidth]) {
    const Vector<T, kWidth> gate = load_vector<kWidth>(product + 2 * row * inner + column);
    const Vector<T, kWidth> up = load_vector<kWidth>(product + (2 * row + 1) * inner + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = rowwise::swiglu(gate[i], up[i]);
  };
  write_operand<T, kMaxActivateRows>(chunk, rows, inner, swiglu, [&](int row, auto store) { store(first_row + row); });
}

// The grid is (token, columns). A thread has the rows of eight slots in flight, and adds them in order.
template <typename T>
__global__ void __launch_bounds__(kCombineThreads) combine_kernel(const MoeChunk chunk) {
  constexpr int kBatch = 8;
  const MoeProblem& p = chunk.problem;
  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * kWidth;
  if (column >= p.hidden) return;
  const T* product = static_cast<const T*>(chunk.product) + column;
  const int end_slot = (blockIdx.x + 1) * p.top_k;

  float sums[kWidth] = {};
  for (int first_slot = blockIdx.x * p.top_k; first_slot < end_slot; first_slot += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      rows[j] = first_slot + j < end_slot ? chunk.row_of_slot[first_slot + j] : -1;
      weights[j] = first_slot + j < end_slot ? p.weights[first_slot + j] : 0;
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    Vector<T, kWidth> outputs[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) outputs[j] = load_vector<kWidth>(product + int64_t{max(rows[j], 0)} * p.hidden);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (rows[j] >= 0) sums[i] += weights[j] * outputs[j][i];
      }
    }
  }
  store_unaligned(static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.hidden + column, round_vector<T>(sums));
}

}  // namespace

void dispatch(const MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  const int tokens_per_cta = std::min(ceil_div<int>(p.tokens, context.card.sms), kDispatchThreads / p.top_k);
  const auto kernel = p.dtype == FDOPS_FLOAT16 ? dispatch_kernel<half> : dispatch_kernel<nv_bfloat16>;
  const int ctas = std::max(ceil_div<int>(p.tokens, tokens_per_cta), context.card.sms);
  launch(kernel, {dim3(ctas), kDispatchThreads}, context, chunk, tokens_per_cta);
}

void activate(const MoeChunk& chunk, const Context& context) {
  const int rows_per_cta = std::min(ceil_div(chunk.slots, 4 * context.card.sms), kMaxActivateRows);
  const auto kernel = chunk.problem.dtype == FDOPS_FLOAT16 ? activate_kernel<half> : activate_kernel<nv_bfloat16>;
  launch(kernel, {dim3(ceil_div(chunk.slots, rows_per_cta)), kActivateThreads}, context, chunk, rows_per_cta);
}

void combine(const MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  const auto kernel = p.dtype == FDOPS_FLOAT16 ? combine_kernel<half> : combine_kernel<nv_bfloat16>;
  launch(kernel, {dim3(p.tokens, ceil_div(p.hidden, kCombineThreads * kWidth)), kCombineThreads}, context, chunk);
}

}  // namespace fdops::cuda
