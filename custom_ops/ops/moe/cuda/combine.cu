// Sums each token's rows of the experts' output.
#include "backends/cuda/vectors.cuh"
#include "ops/moe/cuda/chunk.h"

namespace fdops::cuda {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kWidth = 8;  // the columns that a thread takes at a time

// out is the caller's, and may be aligned to its elements alone.
template <typename T>
__device__ __forceinline__ void store_unaligned(T* to, const Vector<T, kWidth>& vector) {
  if (is_aligned(to, 16)) return store_vector(to, vector);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) to[i] = vector.elements[i];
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

void combine(const MoeChunk& chunk, const Context& context) {
  const MoeProblem& p = chunk.problem;
  const auto kernel = p.dtype == FDOPS_FLOAT16 ? combine_kernel<half> : combine_kernel<nv_bfloat16>;
  launch(kernel, {dim3(p.tokens, ceil_div(p.hidden, kCombineThreads * kWidth)), kCombineThreads}, context, chunk);
}

}  // namespace fdops::cuda
