// The quantisers with a scale for each row: y = f(row) in float32, scale = max|y| / 448, out = e4m3(y / scale).
//
// A CTA owns a row and keeps it in registers between finding the scale and using it, so memory is read once. A row that
// is too long for that, or misaligned, is computed twice, a span at a time. RMSNorm needs no reduction of its own,
// since its factor can be applied to the maximum afterwards.
#include <algorithm>

#include "ops/rowwise/cuda/spans.cuh"

namespace fdops::cuda::rowwise {
namespace {

template <int kRuns, int kWidth>
__device__ __forceinline__ void store_span(const RowwiseProblem& p, int64_t first, float (&y)[kRuns][kWidth],
                                           const Scaling& row) {
  const float reciprocal = 1 / row.scale;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = (run * blockDim.x + threadIdx.x) * kWidth;
    if (first + column >= p.columns) break;
    divide(y[run], row, reciprocal);
    store_e4m3(static_cast<uint8_t*>(p.out) + blockIdx.x * p.columns + first + column, y[run]);
  }
}

// With more than one run, the row must fit in one span.
template <typename F, int kRuns, int kWidth>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(RowwiseProblem p) {
  constexpr bool kNormalizes = F::kKind == Kind::kRmsNorm;
  constexpr bool kHoldsRow = kRuns > 1;
  if (kNormalizes && blockIdx.x == 0) prefetch_weight<typename F::Weight, kWidth>(p);
  wait_for_input<F>();

  const int span = blockDim.x * kRuns * kWidth;
  float y[kRuns][kWidth];
  Statistics statistics;
  if constexpr (kHoldsRow) compute_span<F>(p, 0, y, statistics);

  // Find the scale.
  Scaling row{1, 1, F::kKind == Kind::kPlain && p.given_scale.data};
  if (row.is_given) {
    row.scale = nan_unless_usable(p.given_scale[blockIdx.x]);
  } else {
    if constexpr (!kHoldsRow) {
      for (int64_t first = 0; first < p.columns; first += span) compute_span<F>(p, first, y, statistics);
    }
    statistics = reduce_across_cta<kNormalizes>(statistics);
    if (kNormalizes && p.columns > 0) row.factor = rsqrtf(statistics.squares / p.columns + p.eps);
    row.scale = fp8_row_scale(__uint_as_float(statistics.largest) * row.factor);
    if (threadIdx.x == 0) p.out_scale[blockIdx.x] = row.scale;
  }

  // Divide by it, and store.
  if constexpr (kHoldsRow) {
    store_span(p, 0, y, row);
  } else {
    for (int64_t first = 0; first < p.columns; first += span) {
      compute_span<F>(p, first, y, statistics);
      store_span(p, first, y, row);
    }
  }
}

template <typename F>
void launch_function(const RowwiseProblem& p, const Context& context) {
  // The threads depend on the row's length alone, so a row's bits do not depend on its batch.
  const auto run = [&](auto kernel, int columns_per_thread) {
    const int64_t warps =
        std::clamp<int64_t>(ceil_div<int64_t>(p.columns, 32 * columns_per_thread), 1, kMaxThreads / 32);
    launch(kernel, {dim3(p.rows), dim3(32 * warps)}, context, p);
  };
  constexpr int kWidth = 16 / sizeof(typename F::Element);
  if (!takes_vectors(p)) return run(quantize_kernel<F, 1, 1>, 1);
  if (p.columns > kMaxThreads * F::kRuns * kWidth) return run(quantize_kernel<F, 1, kWidth>, kWidth);
  run(quantize_kernel<F, F::kRuns, kWidth>, F::kRuns * kWidth);
}

}  // namespace

void quantize_by_row(const RowwiseProblem& p, const Context& context) {
  with_function(p, [&](auto function) { launch_function<decltype(function)>(p, context); });
}

}  // namespace fdops::cuda::rowwise

void fdops::run(const RowwiseProblem& p, const cuda::Context& context) {
  using namespace cuda::rowwise;
  if (p.scale_block.rows > 1 && p.out_scale) return quantize_tall_blocks(p, context);
  if (p.scale_block || p.keeps_dtype) return run_by_span(p, context);
  quantize_by_row(p, context);
}
