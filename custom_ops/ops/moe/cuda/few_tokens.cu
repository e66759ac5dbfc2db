// moe for so few tokens that hardly any two share an expert. Sorting them would only add to the kernels that wait for
// each other, so each slot is multiplied by its expert's matrices as a vector:
//
//   kernel     a CTA has                           its warps divide        it writes
//   gate_up    a slot, and 8 rows of gate and up   hidden                  silu(gate) * up, in float32
//   down       a token, and 16 rows of down        the slots, then inner   out
//
// Neighbouring CTAs have the same rows, so slots that do share an expert find its weights in the L2 cache.
#include "ops/moe/cuda/few_tokens.h"

#include "ops/moe/cuda/matrix_vector.cuh"

namespace fdops::cuda {
namespace {

constexpr int kMostTokens = 2;
constexpr int kMostWarps = 16;
constexpr int kUsualWarps = 8;

// Each warp leaves its sums here.
struct WarpSums {
  float sums[kMostWarps][16];

  __device__ void store(float2 own) {
    const int lane = threadIdx.x % 32;
    if (lane % 4 == 0) sums[threadIdx.x / 32][lane / 4] = own.x;
    if (lane % 4 == 1) sums[threadIdx.x / 32][lane / 4 + 8] = own.y;
  }

  template <typename T>
  __device__ float rounded_total(int row, int first_warp, int warps) const {
    float total = 0;
    for (int warp = first_warp; warp < first_warp + warps; ++warp) total += sums[warp][row];
    return T(total);
  }
};

// The grid is (slot, rows).
template <typename T, typename Weight>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    gate_up_kernel(const MoeProblem p, const ExpertMatrices gate_up, float* activations) {
  __shared__ WarpSums shared;
  const int slot = blockIdx.x;
  const int first_row = 8 * blockIdx.y;
  const int warp = uniform(threadIdx.x / 32);
  const int warps = blockDim.x / 32;
  const T* x = static_cast<const T*>(p.x) + slot / p.top_k * p.hidden;
  MatrixVector<T, Weight, T> product(gate_up, warp, warps);
  wait_for_previous_kernel();
  let_next_kernel_start();
  product.load_vector_chunk(x);
  const int expert = uniform(local_expert(p, slot));
  if (expert < 0) return;

  product.choose_rows(expert, first_row, p.inner + first_row);
  product.load_matrix_chunks();
  shared.store(product.multiply(x));
  __syncthreads();
  if (threadIdx.x >= 8) return;
  const float gate = shared.rounded_total<T>(threadIdx.x, 0, warps);
  const float up = shared.rounded_total<T>(threadIdx.x + 8, 0, warps);
  activations[slot * p.inner + first_row + threadIdx.x] = rowwise::swiglu(gate, up);
}

// The grid is (token, rows). The kernel before has waited, so only the activations need waiting for.
template <typename T, typename Weight>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    down_kernel(const MoeProblem p, const ExpertMatrices down, const float* activations, int warps_per_slot) {
  __shared__ WarpSums shared;
  __shared__ float weights[kMostWarps];
  const int first_row = 16 * blockIdx.y;
  const int warp = uniform(threadIdx.x / 32);
  const int slot = blockIdx.x * p.top_k + warp / warps_per_slot;
  const int expert = uniform(local_expert(p, slot));
  const float weight = __ldcg(p.weights + slot);
  let_next_kernel_start();

  float2 sums{};
  if (expert >= 0) {
    MatrixVector<T, Weight, float> product(down, warp % warps_per_slot, warps_per_slot);
    product.choose_rows(expert, first_row, first_row + 8);
    product.load_matrix_chunks();
    product.prefetch_second_step();
    wait_for_previous_kernel();
    product.load_vector_chunk(activations + slot * p.inner);
    sums = product.multiply(activations + slot * p.inner);
  }
  wait_for_previous_kernel();
  shared.store(sums);
  if (threadIdx.x % 32 == 0) weights[warp] = expert >= 0 ? weight : 0;
  __syncthreads();
  if (threadIdx.x >= 16) return;
  float out = 0;
  for (int first = 0; first < blockDim.x / 32; first += warps_per_slot) {
    out += weights[first] * shared.rounded_total<T>(threadIdx.x, first, warps_per_slot);
  }
  static_cast<T*>(p.out)[blockIdx.x * p.hidden + first_row + threadIdx.x] = T(out);
}

// The fewest warps that take no more rounds over a row than `most` would.
int warps_for(const ExpertMatrices& matrices, int most) {
  const int steps = ceil_div(matrices.row_bytes, kMatrixStepBytes);
  return ceil_div(steps, ceil_div(steps, larger(most, 1)));
}

template <typename T, typename Weight>
void launch_both(const MoeProblem& p, const Context& context, float* activations) {
  const ExpertMatrices gate_up(p, p.gate_up, 2 * p.inner, p.hidden);
  const ExpertMatrices down(p, p.down, p.hidden, p.inner);
  // Tuned on an H100.
  const int warps_per_slot = warps_for(down, (sizeof(Weight) == 1 ? kUsualWarps : kMostWarps) / p.top_k);
  launch(gate_up_kernel<T, Weight>, {dim3(p.tokens * p.top_k, p.inner / 8), dim3(32 * warps_for(gate_up, kUsualWarps))},
         context, p, gate_up, activations);
  launch(down_kernel<T, Weight>, {dim3(p.tokens, p.hidden / 16), dim3(32 * p.top_k * warps_per_slot)}, context, p, down,
         activations, warps_per_slot);
}

}  // namespace

bool suits_few_tokens(const MoeProblem& p) {
  const bool seldom_share = p.tokens == 1 || (p.tokens <= kMostTokens && 8 * p.tokens * p.top_k <= p.expert_count);
  const bool has_usual_scales = !p.scale_block || p.scale_block.columns == kMatrixScaleColumns;
  return seldom_share && has_usual_scales && p.top_k <= kMostWarps && is_aligned(p.x, 16);
}

void run_few_tokens(const MoeProblem& p, const Context& context, float* activations) {
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    const auto launch = p.weight_dtype == p.dtype ? launch_both<T, T> : launch_both<T, __nv_fp8_e4m3>;
    launch(p, context, activations);
  };
  p.dtype == FDOPS_FLOAT16 ? launch_for(half{}) : launch_for(nv_bfloat16{});
}

}  // namespace fdops::cuda
