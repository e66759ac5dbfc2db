// The kernels of moe that move rows: dispatch, copy_x, activate and combine. chunk.h says how they fit together.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "ops/moe/cuda/chunk.h"
#include "ops/moe/cuda/inputs.cuh"

namespace fdops::cuda {
namespace {

constexpr int kDispatchThreads = kMaxExperts;  // one for each expert, and one for each of a CTA's slots
constexpr int kOperandThreads = 256;
constexpr int kMaxOperandRows = 16;
constexpr int kCombineThreads = 128;
constexpr int kPrefetchCtas = 132;
constexpr int kWidth = 8;  // the columns that a thread takes at a time

// x and out are the caller's, and may be aligned to their elements alone.
template <typename T>
__device__ __forceinline__ Vector<T, kWidth> load_unaligned(const T* from) {
  Vector<T, kWidth> vector;
  if (is_aligned(from, 16)) {
    reinterpret_cast<uint4&>(vector) = __ldcg(reinterpret_cast<const uint4*>(from));
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector.elements[i] = __ldcg(from + i);
  }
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
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;
  const int row_step = warps / segments;
  for (int row = warp / segments, segment = warp - row * segments; row < rows; row += row_step) {
    visit(row, (segment * 32 + threadIdx.x % 32) * kWidth);
    segment += warps - row_step * segments;
    if (segment >= segments) segment -= segments, ++row;
  }
}

// Writes `rows` rows of a GEMM's operand from `first_row` on, in the weights' dtype, quantised if that is e4m3. The
// whole CTA calls this.
//   compute(row, column, values)   gives kWidth values of one of those rows
//   user(row, i)                   gives the i-th of the `uses` rows of the GEMM that read it and need its scales, or
//   -1
template <typename T, typename Compute, typename User>
__device__ __forceinline__ void write_operand(const MoeProblem& p, const ExpertOperand& operand, int first_row,
                                              int rows, int columns, Compute compute, int uses, User user) {
  __shared__ uint32_t largest_of_row[kMaxOperandRows];
  const bool quantizes = p.weight_dtype == FDOPS_FLOAT8_E4M3;
  const int block = p.scale_block.columns;
  const int block_shift = ceil_log2(block ? block : columns);
  const int block_lanes = block ? block / kWidth : 32;
  const int scales_per_row = ((columns - 1) >> block_shift) + 1;

  // A scale for the whole row takes a pass of its own.
  if (quantizes && !block) {
    if (threadIdx.x < rows) largest_of_row[threadIdx.x] = 0;
    __syncthreads();
    for_each_segment(rows, columns, [&](int row, int column) {
      float values[kWidth] = {};
      if (column < columns) compute(row, column, values);
      const uint32_t largest = rowwise::largest_in_lanes(values, 32);
      if (threadIdx.x % 32 == 0) atomicMax(&largest_of_row[row], largest);
    });
    __syncthreads();
  }

  for_each_segment(rows, columns, [&](int row, int column) {
    float values[kWidth] = {};
    if (column < columns) compute(row, column, values);
    const int index = (first_row + row) * columns + column;
    if (!quantizes) {
      if (column < columns) store_vector(reinterpret_cast<T*>(operand.data) + index, round_vector<T>(values));
      return;
    }
    const uint32_t largest = block ? rowwise::largest_in_lanes(values, block_lanes) : largest_of_row[row];
    const float scale = rowwise::scale_for_e4m3(values, largest);
    if (column < columns) *reinterpret_cast<uint2*>(operand.data + index) = to_e4m3(values);

    // A block's lanes divide its uses between them.
    const int scale_index = block ? column >> block_shift : column / (32 * kWidth);
#pragma unroll 1
    for (int i = threadIdx.x & (block_lanes - 1); i < uses && scale_index < scales_per_row; i += block_lanes) {
      if (const int to = user(row, i); to >= 0) operand.scales[to * scales_per_row + scale_index] = scale;
    }
  });
}

// With few rows for each expert the weights set the pace, and memory would idle until the next GEMM starts. So each of
// the first CTAs asks the L2 cache for a part of the matrix of one of the first slots' experts. Tuned on an H100.
__device__ __forceinline__ void prefetch_weights(const MoeChunk& chunk, const ExpertWeights& weights,
                                                 int64_t elements) {
  constexpr int kSlots = 12;
  constexpr int kCtaBytes = 64 << 10;
  if (chunk.tile_m >= 128 || blockIdx.x >= kPrefetchCtas || threadIdx.x != blockDim.x - 1) return;
  const MoeProblem& p = chunk.problem;
  const int slots = min(chunk.slots, kSlots);
  const int expert = local_expert(p, blockIdx.x % slots);
  const int64_t bytes = elements * element_bytes(p.weight_dtype);
  const int first = blockIdx.x / slots * kCtaBytes;
  if (expert >= 0 && first + kCtaBytes <= bytes) prefetch_to_l2(weights.data + expert * bytes + first, kCtaBytes);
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

// x is ready once dispatch lets this start, and only the scales' places have to be waited for.
template <typename T>
__global__ void __launch_bounds__(kOperandThreads) copy_x_kernel(const MoeChunk chunk) {
  const MoeProblem& p = chunk.problem;
  const int token = blockIdx.x;
  let_next_kernel_start();
  const auto read = [&](int, int column, float (&values)[kWidth]) {
    to_floats(load_unaligned(static_cast<const T*>(p.x) + token * p.hidden + column), values);
  };
  const auto user = [&](int, int j) {
    wait_for_previous_kernel();
    return __ldcg(chunk.row_of_slot + token * p.top_k + j);
  };
  write_operand<T>(p, chunk.x, token, 1, p.hidden, read, p.top_k, user);
  wait_for_previous_kernel();
}

template <typename T>
__global__ void __launch_bounds__(kOperandThreads) activate_kernel(const MoeChunk chunk, int rows_per_cta) {
  const int inner = chunk.problem.inner;
  const int first_row = blockIdx.x * rows_per_cta;
  const int rows = min(rows_per_cta, chunk.counts->rows - first_row);
  prefetch_weights(chunk, chunk.problem.down, int64_t{inner} * chunk.problem.hidden);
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
  const auto user = [&](int row, int) { return first_row + row; };
  write_operand<T>(chunk.problem, chunk.activations, first_row, rows, inner, swiglu, 1, user);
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
  const int ctas = std::max(ceil_div<int>(p.tokens, tokens_per_cta), kPrefetchCtas);
  launch(dispatch_kernel, {dim3(ctas), kDispatchThreads}, context, chunk, tokens_per_cta);
}

void copy_x(const MoeChunk& chunk, const Context& context) {
  const auto kernel = chunk.problem.dtype == FDOPS_FLOAT16 ? copy_x_kernel<half> : copy_x_kernel<nv_bfloat16>;
  launch(kernel, {dim3(chunk.problem.tokens), kOperandThreads}, context, chunk);
}

void activate(const MoeChunk& chunk, const Context& context) {
  const int rows_per_cta = std::min(ceil_div(chunk.slots, 4 * context.card.sms), kMaxOperandRows);
  const auto kernel = chunk.problem.dtype == FDOPS_FLOAT16 ? activate_kernel<half> : activate_kernel<nv_bfloat16>;
  const int ctas = std::max(ceil_div(chunk.slots, rows_per_cta), kPrefetchCtas);
  launch(kernel, {dim3(ctas), kOperandThreads}, context, chunk, rows_per_cta);
}

void combine(const MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  const auto kernel = p.dtype == FDOPS_FLOAT16 ? combine_kernel<half> : combine_kernel<nv_bfloat16>;
  launch(kernel, {dim3(p.tokens, ceil_div(p.hidden, kCombineThreads * kWidth)), kCombineThreads}, context, chunk);
}

}  // namespace fdops::cuda
