// Launches the Hopper GEMM, and holds its kernels for FP8 with a scale for each row.
#include "ops/gemm/cuda/kernel_sm90.cuh"

namespace fdops::cuda {
namespace gemm90 {
namespace {

Kernel choose_kernel(const GemmKernel& kernel) {
  if (has_block_scales(kernel.format)) return find_block_scaled_kernel(kernel);
  if (is_16_bit(kernel.format)) return find_16_bit_kernel(kernel);
  if (kernel.format == GemmFormat::kE5m2) return find_kernel<GemmFormat::kE5m2>(kernel);
  if (kernel.format == GemmFormat::kE4m3FastAccum) return find_kernel<GemmFormat::kE4m3FastAccum>(kernel);
  return find_kernel<GemmFormat::kE4m3>(kernel);
}

CUtensorMap operand_map(const Matrix& matrix, int64_t rows, int64_t row_bytes, int box_rows) {
  return tensor_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT8, matrix.data, {cuuint64_t(row_bytes), cuuint64_t(rows)},
                       {cuuint64_t(matrix.row_stride)}, {kGemmStepK, cuuint32_t(box_rows)});
}

// Its boxes are those of Staging.
CUtensorMap output_map(const GemmProblem& problem, const GemmPlan& plan) {
  const cuuint32_t columns = plan.swapped ? kSwappedBoxWidth : output_box_width(plan.tile.columns);
  const cuuint32_t tokens = plan.swapped ? plan.tile.columns : 16;
  const auto swizzle = columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  return tensor_map<2>(CU_TENSOR_MAP_DATA_TYPE_UINT16, problem.out, {cuuint64_t(problem.n), cuuint64_t(problem.m)},
                       {cuuint64_t(problem.n * 2)}, {columns, tokens}, swizzle);
}

Schedule make_schedule(const GemmProblem& problem, const RowTiles& row_tiles, const GemmShape& shape,
                       const GemmPlan& plan, const GemmLayout& layout) {
  Schedule s{tile_scheduler(plan, shape, layout, row_tiles), Divisor(plan.tile_n() / 4)};
  const int steps = ceil_div<int64_t>(shape.k, kGemmStepK);
  s.splits = plan.splits;
  s.steps = steps / plan.splits;
  s.longer_splits = steps % plan.splits;
  s.stages = layout.stages;
  s.staging_offset = layout.staging_offset;
  s.control_offset = layout.control_offset;
  s.early_steps = layout.early_steps;
  s.prefetch = layout.prefetch;
  s.partial_pitch = layout.partial_pitch;
  s.tokens_per_split = ceil_div(std::min<int>(problem.m, plan.tile_m()), plan.splits);
  s.swapped = plan.swapped;
  s.staged = layout.staged;
  s.quads_aligned = problem.n % 4 == 0 && is_aligned(problem.out, 4 * element_bytes(problem.out_dtype));
  s.ready_early = row_tiles.ready_early;
  s.x_rows = row_tiles.x_rows;
  return s;
}

}  // namespace
}  // namespace gemm90

void gemm_sm90(const GemmProblem& problem, const RowTiles& row_tiles, OutputGaps gaps, const GemmShape& shape,
               const GemmPlan& plan, const Context& context, float* out_scales) {
  using namespace gemm90;
  using Hint = cute::TMA::CacheHintSm90;
  const GemmLayout layout = lay_out(plan, shape, context.card.sms);
  const GemmKernel kernel = shape.kernel(plan, layout.alternates);
  Arguments args{make_schedule(problem, row_tiles, shape, plan, layout),
                 BlockScales(problem, kernel.halves() * problem.n),
                 problem,
                 {},
                 OutputLayout(problem, gaps),
                 out_scales};
  if (out_scales) args.grouped_out.pitch /= 2;  // it counts 16 bits
  for (const bool is_x : {false, true}) {
    const int rows = is_x ? problem.m : problem.n;
    const int halves = is_x ? 1 : kernel.halves();
    const int groups = kernel.grouped && !is_x ? row_tiles.groups : 1;
    const int tile_rows = is_x ? plan.tile_m() : plan.tile_n();
    const int sharers = is_x ? plan.cluster_n : plan.cluster_m;
    // An operand with fewer rows than a tile loads only those. What the other rows hold reaches no output.
    const int box_rows = sharers > 1 ? tile_rows / sharers : std::min(rows, tile_rows);
    args.operands[is_x] = operand_map(is_x ? problem.x : problem.weight, groups * halves * rows, shape.k, box_rows);
    Feed& feed = args.feeds[is_x];
    feed.cache_hint = uint64_t(!is_x && layout.streams_weights ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    feed.offset = is_x == plan.swapped ? plan.tile.rows * kGemmStepK : 0;
    feed.bytes = halves * box_rows * sharers * kGemmStepK;
    feed.slice_rows = sharers > 1 ? box_rows : 0;
  }
  if (layout.staged && !kernel.grouped) args.out = output_map(problem, plan);

  const dim3 cluster(1, plan.cluster_size());
  const dim3 grid(layout.clusters, cluster.y);
  const dim3 threads(128 * (plan.tile.warpgroups() + 1));
  launch(choose_kernel(kernel), {grid, threads, layout.shared_bytes, cluster}, context, args);
}

}  // namespace fdops::cuda
