// The ops whose result needs no maximum over a row: rms_norm, swiglu, and the quantisers with scales for blocks that
// have one row or are given.
//
// A span holds whole blocks, and neighbouring lanes find a block's maximum between them. So each span of a row can go
// to a CTA of its own, blockIdx.y, which keeps a launch of one token short. Only RMSNorm needs the whole row, for its
// factor. It holds the row in one span, or else computes it twice.
#include <algorithm>

#include "backends/cuda/integers.h"
#include "ops/rowwise/cuda/spans.cuh"

namespace fdops::cuda::rowwise {
namespace {

constexpr int kNarrowestBlock = 32;
constexpr int kWidestBlock = 128;

// The bits of max|y| over the block that a thread's run is in. Every thread of the CTA must call it.
template <int kWidth>
__device__ __forceinline__ uint32_t largest_in_block(const float (&y)[kWidth], int block_columns) {
  uint32_t largest = largest_bits(y);
  if constexpr (kWidth > 1) {
#pragma unroll
    for (int lanes = 1; lanes * kWidth < kWidestBlock; lanes *= 2) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, largest, lanes);
      if (lanes * kWidth < kNarrowestBlock || lanes * kWidth < block_columns) largest = max(largest, other);
    }
  } else {
    // A block is one, two or four whole warps.
    __shared__ uint32_t of_warp[kMaxThreads / 32];
    const int warp = threadIdx.x / 32;
    largest = __reduce_max_sync(kAllLanes, largest);
    __syncthreads();  // the last call's readers are done
    if (threadIdx.x % 32 == 0) of_warp[warp] = largest;
    __syncthreads();
    for (int other = 1; other < block_columns / 32; ++other) largest = max(largest, of_warp[warp ^ other]);
  }
  return largest;
}

template <typename F, int kRuns, int kWidth>
__device__ __forceinline__ void store_blocks(const RowwiseProblem& p, int64_t first, float (&y)[kRuns][kWidth],
                                             float factor) {
  // Shifts, since a 64-bit division would take as long as the rest.
  const int width = p.scale_block.columns;
  const int shift = ceil_log2(width);
  const bool is_given = F::kKind == Kind::kPlain && p.given_scale.data;
  const int64_t band = is_given ? p.band_of(blockIdx.x) : blockIdx.x;
  const int64_t first_scale = band * ((p.columns + width - 1) >> shift) + (first >> shift);
  const int left = min(p.columns - first, int64_t{kMaxThreads * kRuns * kWidth});
  const auto column_of = [](int run) -> int { return (run * blockDim.x + threadIdx.x) * kWidth; };

  // With no branch between the runs, their chains of instructions overlap. A run past the end repeats the row's last
  // one, so it leaves the last block's maximum as it is.
  float scales[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (is_given) {
      scales[run] = nan_unless_usable(p.given_scale.data[first_scale + (min(column_of(run), left - 1) >> shift)]);
      divide(y[run], {factor, scales[run], true}, 1 / scales[run]);
    } else {
      scales[run] = scale_for_e4m3(y[run], largest_in_block(y[run], width), factor);
    }
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = column_of(run);
    if (column >= left) break;
    store_e4m3(static_cast<uint8_t*>(p.out) + blockIdx.x * p.columns + first + column, y[run]);
    if (!is_given && (column & (width - 1)) == 0) p.out_scale[first_scale + (column >> shift)] = scales[run];
  }
}

template <typename T, int kRuns, int kWidth>
__device__ __forceinline__ void store_rounded(const RowwiseProblem& p, int64_t first, float (&y)[kRuns][kWidth],
                                              float factor) {
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = (run * blockDim.x + threadIdx.x) * kWidth;
    if (first + column >= p.columns) break;
#pragma unroll
    for (float& value : y[run]) value *= factor;
    store_vector(static_cast<T*>(p.out) + blockIdx.x * p.columns + first + column, round_vector<T>(y[run]));
  }
}

// For RMSNorm gridDim.y is 1, and with more than one run the row must fit in one span.
template <typename F, int kRuns, int kWidth>
__global__ void __launch_bounds__(kMaxThreads) span_kernel(RowwiseProblem p) {
  constexpr bool kNormalizes = F::kKind == Kind::kRmsNorm;
  constexpr bool kHoldsRow = kNormalizes && kRuns > 1;
  if (kNormalizes && blockIdx.x == 0) prefetch_weight<typename F::Weight, kWidth>(p);
  const float per_column = 1.f / p.columns;
  wait_for_input<F>();

  const int64_t span = blockDim.x * kRuns * kWidth;
  float y[kRuns][kWidth];
  Statistics statistics;
  float factor = 1;
  if constexpr (kHoldsRow) {
    compute_span<F>(p, 0, y, statistics);
  } else if constexpr (kNormalizes) {
    for (int64_t first = 0; first < p.columns; first += span) compute_span<F>(p, first, y, statistics);
  }
  if constexpr (kNormalizes) {
    factor = rsqrtf(reduce_across_cta<true>({0, statistics.squares}).squares * per_column + p.eps);
  }

  const auto store = [&](int64_t first) {
    if (F::kKind != Kind::kPlain && p.keeps_dtype) return store_rounded<typename F::Element>(p, first, y, factor);
    store_blocks<F>(p, first, y, factor);
  };
  if constexpr (kHoldsRow) {
    store(0);
  } else {
    for (int64_t first = blockIdx.y * span; first < p.columns; first += gridDim.y * span) {
      compute_span<F>(p, first, y, statistics);
      store(first);
    }
  }
}

template <typename F, int kRuns, int kWidth>
void launch_spans(const RowwiseProblem& p, const Context& context, int most_threads) {
  constexpr int64_t kMaxGridY = 65535;
  constexpr int64_t kStep = kWidth == 1 ? kWidestBlock : 32;  // threads whose runs are whole blocks
  const int64_t spans = ceil_div<int64_t>(p.columns, most_threads * kRuns * kWidth);
  const int64_t threads = round_up(ceil_div(p.columns, spans * kRuns * kWidth), kStep);
  const dim3 grid(p.rows, F::kKind == Kind::kRmsNorm ? 1 : std::min(spans, kMaxGridY));
  launch(span_kernel<F, kRuns, kWidth>, {grid, dim3(threads)}, context, p);
}

template <typename F>
void launch_function(const RowwiseProblem& p, const Context& context) {
  constexpr int kWidth = 16 / sizeof(typename F::Element);
  constexpr bool kNormalizes = F::kKind == Kind::kRmsNorm;
  const int most_threads = kNormalizes ? kMaxThreads : 256;
  if (!takes_vectors(p)) return launch_spans<F, 1, 1>(p, context, most_threads);
  // RMSNorm's threads depend on the row's length alone, so a row's bits do not depend on its batch. The others have no
  // sum. They take one run a thread while the card has room for all those threads, and then two, for more loads in
  // flight. Small CTAs find room beside those of the kernel before.
  const bool one_run = kNormalizes ? p.columns > kMaxThreads * 2 * kWidth
                                   : p.rows * p.columns <= int64_t{context.card.sms} * kMaxThreads * kWidth;
  if (one_run) return launch_spans<F, 1, kWidth>(p, context, kNormalizes ? kMaxThreads : 128);
  launch_spans<F, 2, kWidth>(p, context, most_threads);
}

}  // namespace

void run_by_span(const RowwiseProblem& p, const Context& context) {
  with_function(p, [&](auto function) { launch_function<decltype(function)>(p, context); });
}

}  // namespace fdops::cuda::rowwise
