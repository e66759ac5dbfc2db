// What the row-wise kernels share: computing a function of a row into registers, and storing that as e4m3.
//
// A CTA works on row blockIdx.x. A span is the columns that it holds at a time: kRuns vectors of kWidth elements for
// each thread. RMSNorm's y is (x * weight) times one factor for the row, which is applied last.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/fast_math.cuh"
#include "backends/cuda/vectors.cuh"
#include "ops/rowwise/op.h"

namespace fdops::cuda::rowwise {

using Kind = RowwiseProblem::Kind;

constexpr int kMaxThreads = 1024;

struct Statistics {
  uint32_t largest = 0;  // the bits of max|y|; as integers they order NaN above everything
  float squares = 0;
};

// The bits of max|y|, or `largest` if that is more. The instruction's NaN has no sign.
template <int kWidth>
__device__ __forceinline__ uint32_t largest_bits(const float (&y)[kWidth], uint32_t largest = 0) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+r"(largest) : "f"(fabsf(y[i])));
  return largest;
}

// The bits of the largest magnitude among so many neighbouring lanes.
template <int kWidth>
__device__ __forceinline__ uint32_t largest_in_lanes(const float (&values)[kWidth], int lanes) {
  uint32_t largest = largest_bits(values);
  for (int step = 1; step < lanes; step *= 2) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
  return largest;
}

// Every thread gets the totals, added in a fixed order.
template <bool kSquares>
__device__ __forceinline__ Statistics reduce_across_cta(Statistics mine) {
  __shared__ Statistics of_warp[kMaxThreads / 32];
  const auto reduce_across_warp = [](Statistics& s) {
    s.largest = __reduce_max_sync(kAllLanes, s.largest);
#pragma unroll
    for (int lanes = 16; kSquares && lanes; lanes /= 2) s.squares += __shfl_xor_sync(kAllLanes, s.squares, lanes);
  };
  const int lane = threadIdx.x % 32;
  reduce_across_warp(mine);
  if (lane == 0) of_warp[threadIdx.x / 32] = mine;
  __syncthreads();
  Statistics all = lane < blockDim.x / 32 ? of_warp[lane] : Statistics{};
  reduce_across_warp(all);
  return all;
}

// __expf and __fdividef would double the instructions, for subnormal numbers that vanish beside the 1.
__device__ __forceinline__ float swiglu(float gate, float up) {
  return gate * fast_reciprocal(1 + fast_exp2(gate * -kLog2e)) * up;
}

// One of the three functions of a row, with its element type and its weight's.
template <Kind kGivenKind, typename T, typename W = T, bool kWithResidual = false>
struct Function {
  using Element = T;
  using Weight = W;
  static constexpr Kind kKind = kGivenKind;
  static constexpr bool kResidual = kWithResidual;
  static constexpr int kRuns = kResidual || sizeof(W) > sizeof(T) ? 2 : 4;  // of 16 bytes, which 64 registers hold
};

// Computes the span that starts at `first`, but for RMSNorm's factor. Runs past the end repeat the last one,
// which leaves the maximum as it is.
template <typename F, int kRuns, int kWidth>
__device__ __forceinline__ void compute_span(const RowwiseProblem& p, int64_t first, float (&y)[kRuns][kWidth],
                                             Statistics& statistics) {
  using T = typename F::Element;
  constexpr Kind kKind = F::kKind;
  const auto* weight = static_cast<const typename F::Weight*>(p.weight.data) + first;
  const int64_t start = blockIdx.x * p.columns + first;
  const T* x = static_cast<const T*>(p.x) + start + (kKind == Kind::kSwiglu ? blockIdx.x * p.columns : 0);
  const T* other = kKind == Kind::kSwiglu ? x + p.columns : static_cast<const T*>(p.residual) + start;
  const int left = min(p.columns - first, int64_t{kMaxThreads * kRuns * kWidth});

  // All loads come first, so that they are in flight together. `other` is the second half of the row, or the residual.
  Vector<T, kWidth> xs[kRuns];
  Vector<T, kWidth> others[kRuns];
  Vector<typename F::Weight, kWidth> weights[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = min(int(run * blockDim.x + threadIdx.x) * kWidth, left - kWidth);
    xs[run] = load_vector<kWidth>(x + column);
    if (kKind == Kind::kSwiglu || F::kResidual) others[run] = load_vector<kWidth>(other + column);
    if (kKind == Kind::kRmsNorm) weights[run] = load_vector<kWidth>(weight + column);
  }
  __syncwarp();  // or ptxas would put off the weights' loads until the others have landed

#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = (run * blockDim.x + threadIdx.x) * kWidth;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) y[run][i] = xs[run][i];
    if constexpr (kKind == Kind::kSwiglu) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) y[run][i] = swiglu(y[run][i], others[run][i]);
    } else if constexpr (kKind == Kind::kRmsNorm) {
      if constexpr (F::kResidual) add_vector(xs[run], others[run]);
      if (p.out_sum && column < left) store_vector(static_cast<T*>(p.out_sum) + start + column, xs[run]);
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        squares += xs[run][i] * xs[run][i];
        y[run][i] = xs[run][i] * weights[run][i];
      }
      if (column < left) statistics.squares += squares;
    }
    statistics.largest = largest_bits(y[run], statistics.largest);
  }
}

// Rounds to nearest even, saturates and keeps NaN.
template <int kWidth>
__device__ __forceinline__ void store_e4m3(uint8_t* to, const float (&values)[kWidth]) {
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(float4{values[i], values[i + 1], values[i + 2], values[i + 3]}).__x;
  };
  if constexpr (kWidth == 1) *to = __nv_fp8_e4m3(values[0]).__x;
  if constexpr (kWidth == 4) *reinterpret_cast<uint32_t*>(to) = four(0);
  if constexpr (kWidth == 8) *reinterpret_cast<uint2*>(to) = {four(0), four(4)};
}

// In a model the weight has left L2 since its last use. A prefetch is safe while the previous kernel runs.
template <typename Weight, int kWidth>
__device__ __forceinline__ void prefetch_weight(const RowwiseProblem& p) {
  const auto* weight = static_cast<const Weight*>(p.weight.data);
  for (int64_t column = threadIdx.x * kWidth; column < p.columns; column += blockDim.x * kWidth) {
    prefetch_to_l2(weight + column);
  }
}

// A GEMM usually follows. With few rows it may start at once, and prefetch its weights while this kernel waits and
// runs. With more, it does better to meet an empty card, where its CTAs spread evenly over the SMs. So it does after
// SwiGLU, since the long GEMM before that needs all of memory's bandwidth to its end.
template <typename F>
__device__ __forceinline__ void wait_for_input() {
  constexpr int kFewRows = 16;
  if (F::kKind != Kind::kSwiglu && gridDim.x <= kFewRows) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// What turns some y into FP8 values.
struct Scaling {
  float factor;  // RMSNorm's, or 1
  float scale;
  bool is_given;
};

// y = y * factor / scale. `reciprocal` is 1 / scale.
template <int kWidth>
__device__ __forceinline__ void divide(float (&y)[kWidth], const Scaling& by, float reciprocal) {
  if (by.is_given) {
#pragma unroll
    for (float& value : y) value /= by.scale;
  } else {
    // One correction gives the rounded quotient, as our own scale is normal and the values are finite.
#pragma unroll
    for (float& value : y) {
      const float scaled = value * by.factor;
      const float quotient = scaled * reciprocal;
      value = fmaf(-fmaf(quotient, by.scale, -scaled), reciprocal, quotient);
    }
  }
}

// Divides values * factor by the scale that they call for, and returns that. `largest` has the bits of max|values|.
// It matches fp8_row_scale, but calls no routine for division, which would take branches and registers.
template <int kWidth>
__device__ __forceinline__ float scale_for_e4m3(float (&values)[kWidth], uint32_t largest, float factor = 1) {
  float quotient[] = {__uint_as_float(largest) * factor};
  const bool is_zero = quotient[0] == 0;
  divide(quotient, {1, 448, false}, 1.f / 448);  // which makes Inf NaN
  const float scale = is_zero ? 1 : quotient[0] < FLT_MIN ? FLT_MIN : quotient[0];
  const float rough = fast_reciprocal(scale);
  divide(values, {factor, scale, false}, fmaf(fmaf(-scale, rough, 1), rough, rough));
  return scale;
}

// Whether threads can move 16 bytes of x at a time. Otherwise kWidth is 1.
inline bool takes_vectors(const RowwiseProblem& p) {
  return p.columns > 0 && p.columns % 8 == 0 && is_aligned(p.out, p.keeps_dtype ? 16 : 8) && is_aligned(p.x, 16) &&
         is_aligned(p.residual, 16) && is_aligned(p.out_sum, 16) && is_aligned(p.weight.data, 16);
}

// Calls visit with the problem's Function.
template <typename Visit>
void with_function(const RowwiseProblem& p, Visit visit) {
  with_float_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    if (p.kind == Kind::kPlain) return visit(Function<Kind::kPlain, T>{});
    if (p.kind == Kind::kSwiglu) return visit(Function<Kind::kSwiglu, T>{});
    if (p.weight.is_float32) {
      return p.residual ? visit(Function<Kind::kRmsNorm, T, float, true>{})
                        : visit(Function<Kind::kRmsNorm, T, float>{});
    }
    p.residual ? visit(Function<Kind::kRmsNorm, T, T, true>{}) : visit(Function<Kind::kRmsNorm, T, T>{});
  });
}

// Each has a file of its own.
void quantize_by_row(const RowwiseProblem& p, const Context& context);
void run_by_span(const RowwiseProblem& p, const Context& context);
void quantize_tall_blocks(const RowwiseProblem& p, const Context& context);

}  // namespace fdops::cuda::rowwise
