// Sends a GEMM to its kernel. An operand that is strided along K or misaligned is first copied into the scratch.
#include <algorithm>

#include "ops/gemm/cuda/gemm.cuh"
#include "ops/gemm/tuning.h"

namespace fdops::cuda {
namespace {

constexpr int kAlignment = 16;
constexpr int kPackThreads = 256;

// The size of the operand's copy, or 0 if the kernels can read it where it is.
int64_t packed_bytes(const Matrix& matrix, int64_t rows, const GemmProblem& problem) {
  const int element = element_bytes(problem.dtype);
  const int64_t row_bytes = problem.k * element;
  const bool rows_aligned = matrix.row_stride >= row_bytes && matrix.row_stride % kAlignment == 0;
  if (matrix.k_stride == element && rows_aligned && is_aligned(matrix.data, kAlignment)) return 0;
  return rows * round_up<int64_t>(row_bytes, kAlignment);
}

// A thread gathers 16 bytes of a row. Neighbouring threads follow the operand's denser axis.
template <typename Element>
__global__ void pack_operand(Matrix from, int64_t rows, int64_t k, uint4* to) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  constexpr int kEach = kAlignment / sizeof(Element);
  const int64_t chunks = ceil_div<int64_t>(k, kEach);
  const int64_t index = int64_t{blockIdx.x} * kPackThreads + threadIdx.x;
  if (index >= rows * chunks) return;
  const bool transposed = from.row_stride < from.k_stride;
  const int64_t row = transposed ? index % rows : index / chunks;
  const int64_t chunk = transposed ? index / rows : index % chunks;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t column = chunk * kEach + i;
    const auto* element = reinterpret_cast<const Element*>(from.data + row * from.row_stride + column * from.k_stride);
    const int byte = i * sizeof(Element);
    if (column < k) words[byte / 4] |= uint32_t{*element} << byte % 4 * 8;
  }
  to[row * chunks + chunk] = {words[0], words[1], words[2], words[3]};
}

// Takes what it needs from the front of the scratch.
Matrix packed(const Matrix& matrix, int64_t rows, const GemmProblem& problem, uint8_t*& scratch,
              const Context& context) {
  const int64_t bytes = packed_bytes(matrix, rows, problem);
  if (bytes == 0) return matrix;
  const Matrix copy{scratch, bytes / rows, element_bytes(problem.dtype)};
  const dim3 grid(ceil_div<int64_t>(bytes, kAlignment * kPackThreads));
  const auto kernel = copy.k_stride == 1 ? pack_operand<uint8_t> : pack_operand<uint16_t>;
  launch(kernel, {grid, kPackThreads}, context, matrix, rows, problem.k, reinterpret_cast<uint4*>(scratch));
  scratch += bytes;
  return copy;
}

// A tensor map cannot describe an empty operand, and its coordinates have 32 bits.
bool runs_on_sm90(const GemmProblem& problem, const Context& context) {
  return context.backend == Backend::kSm90 && problem.k > 0 && problem.k * element_bytes(problem.dtype) <= kMaxRows;
}

int64_t gemm_scratch_bytes(const GemmProblem& problem, const Context& context) {
  return packed_bytes(problem.x, problem.m, problem) + packed_bytes(problem.weight, problem.n, problem) +
         (runs_on_sm90(problem, context) ? 0 : gemm_sm80_scratch_bytes(problem, context));
}

void gemm(const GemmProblem& given, const Context& context, void* scratch) {
  const Card& card = context.card;
  const GemmShape shape = gemm_shape(given);
  [[maybe_unused]] const std::optional<GemmPlan> tuned = tuned_gemm_plan(card.name, shape.m, shape.n, shape.k);
  GemmProblem problem = given;
  auto* rest = static_cast<uint8_t*>(scratch);
  problem.x = packed(given.x, given.m, given, rest, context);
  problem.weight = packed(given.weight, given.n, given, rest, context);
  if (!runs_on_sm90(problem, context)) return gemm_sm80(problem, {}, {}, rest, context);
#ifdef FDOPS_WITH_SM90
  const bool as_tuned = tuned && problem.out_dtype != FDOPS_FLOAT32 && can_run(*tuned, shape);
  gemm_sm90(problem, {}, {}, shape, as_tuned ? *tuned : choose_gemm_plan(shape, card.sms), context);
#endif
}

GemmShape grouped_shape(const GemmProblem& problem, int row_tiles, bool gated) {
  GemmShape shape = gemm_shape(problem);
  shape.row_tiles = row_tiles;
  shape.gated = gated;
  return shape;
}

}  // namespace

int grouped_tile_m(const GemmProblem& problem, int rows, const Context& context) {
  return runs_on_sm90(problem, context) ? choose_grouped_tile_m(gemm_shape(problem), rows) : gemm_sm80_tile_m(rows);
}

void grouped_gemm(const GemmProblem& problem, const RowTiles& row_tiles, const Context& context, OutputGaps gaps) {
  if (!runs_on_sm90(problem, context)) return gemm_sm80(problem, row_tiles, gaps, nullptr, context);
#ifdef FDOPS_WITH_SM90
  const GemmShape shape = grouped_shape(problem, row_tiles.capacity, /*gated=*/false);
  GemmPlan plan = choose_grouped_plan(shape, row_tiles.tile_m, context.card.sms);
  if (row_tiles.x_rows) plan.cluster_n = 1;  // only TMA can copy for two CTAs
  gemm_sm90(problem, row_tiles, gaps, shape, plan, context);
#endif
}

bool has_gated_gemm(const GemmProblem& problem, int tile_m, const Context& context) {
  const GemmShape shape = grouped_shape(problem, 1, /*gated=*/true);
  const bool fills_tiles = tile_m == kGatedPlan.tile_m() && problem.n % kGatedPlan.tile_n() == 0;
  return runs_on_sm90(problem, context) && fills_tiles && can_run(kGatedPlan, shape);
}

void gated_gemm(const GemmProblem& problem, const RowTiles& row_tiles, float* out_scales, const Context& context) {
#ifdef FDOPS_WITH_SM90
  const GemmShape shape = grouped_shape(problem, row_tiles.capacity, /*gated=*/true);
  gemm_sm90(problem, row_tiles, {}, shape, kGatedPlan, context, problem.scale_block ? out_scales : nullptr);
#endif
}

}  // namespace fdops::cuda

int64_t fdops::scratch_bytes(const GemmProblem& problem, const cuda::Context& context) {
  return cuda::gemm_scratch_bytes(problem, context);
}

void fdops::run(const GemmProblem& problem, const cuda::Context& context, void* scratch) {
  cuda::gemm(problem, context, scratch);
}
