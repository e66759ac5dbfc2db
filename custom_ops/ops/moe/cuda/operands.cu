// The kernels of moe that write a GEMM's operand: copy_x and activate.
#include <algorithm>

#include "ops/moe/cuda/prefetch.cuh"

namespace fdops::cuda {
namespace {

constexpr int kOperandThreads = 256;
constexpr int kMaxOperandRows = 16;
constexpr int kWidth = 8;  // the columns that a thread takes at a time

// x is the caller's, and may be aligned to its elements alone.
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
//   user(row, i)                   gives the i-th of the `uses` rows of the GEMM that need its scales, or -1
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

}  // namespace

void copy_x(const MoeChunk& chunk, const Context& context) {
  const auto kernel = chunk.problem.dtype == FDOPS_FLOAT16 ? copy_x_kernel<half> : copy_x_kernel<nv_bfloat16>;
  launch(kernel, {dim3(chunk.problem.tokens), kOperandThreads}, context, chunk);
}

void activate(const MoeChunk& chunk, const Context& context) {
  const int rows_per_cta = std::min(ceil_div(chunk.slots, 4 * context.card.sms), kMaxOperandRows);
  const auto kernel = chunk.problem.dtype == FDOPS_FLOAT16 ? activate_kernel<half> : activate_kernel<nv_bfloat16>;
  const int ctas = std::max(ceil_div(chunk.slots, rows_per_cta), kWeightPrefetchCtas);
  launch(kernel, {dim3(ctas), kOperandThreads}, context, chunk, rows_per_cta);
}

}  // namespace fdops::cuda
