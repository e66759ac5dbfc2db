#include "ops/gemm/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace fdops {
namespace {

constexpr int kSharedBytesPerSm = 228 * 1024, kReservedBytesPerCta = 1024;
constexpr size_t kRememberedShapes = 4096;

// The weights that all CTAs together load in one step.
double step_megabytes(const GemmPlan& plan, const GemmShape& shape) {
  return 1e-6 * kGemmStepK * shape.n * plan.splits * std::max(shape.row_tiles, 1);
}

// The next three let a GEMM overlap its neighbours in a model's layer. They were tuned on an H100 SXM.
//
// With few tokens it prefetches for as long as it waits, no faster than memory delivers, since a queue would delay the
// kernel that it waits for. It takes every fourth pair of steps, so that memory is busy with the others while it reads
// those from L2. With more tokens, any more than the first 2 MB delay the loads that the first steps wait for.
GemmPrefetch choose_prefetch(const GemmPlan& plan, const GemmShape& shape) {
  constexpr double kCyclesPerMegabyte = 600;
  const double pair = 2 * step_megabytes(plan, shape);
  // A quarter of a pair counts as one. The bound on a pair's size keeps its cycles within an int.
  const auto pairs_in = [&](double megabytes, double most) { return int(std::min(megabytes / pair + .75, most)); };
  if (shape.m <= kGemmFewTokens) return {pairs_in(24, 64), 8, int(kCyclesPerMegabyte * std::min(pair, 100.))};
  return {shape.m <= 256 ? pairs_in(2, 8) : 0, 2, 0};
}

// The next kernel takes about as long to launch as these steps take. An earlier start gains some models 1% and costs
// others as much, and it slows GEMMs that follow each other by a fifth.
int early_steps(const GemmPlan& plan, const GemmShape& shape) {
  const bool few_tokens = shape.m <= kGemmFewTokens && shape.row_tiles == 0;
  const double megabytes = few_tokens ? std::min(6., 1e-6 * shape.n * shape.k / 4) : 2;
  return megabytes / step_megabytes(plan, shape) + .5;
}

int shared_budget(const GemmKernel& kernel, int ctas_per_sm) {
  return kSharedBytesPerSm / ctas_per_sm - kReservedBytesPerCta - kernel.control_bytes();
}

// 7 MB in flight keep memory busy, and the shared memory that this leaves lets the next kernels start. But a CTA must
// stay too large for an SM to take a third, since one SM cannot load as fast as that would need.
int enough_stages(const GemmPlan& plan, const GemmShape& shape) {
  const GemmKernel kernel = shape.kernel(plan);
  return std::max({4, shared_budget(kernel, 3) / kernel.stage_bytes() + 1, int(7 / step_megabytes(plan, shape) + .5)});
}

bool is_worth_trying(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const bool shares = plan.cluster_m * plan.cluster_n > 1;
  const bool smallest = plan.tile_m() == (plan.swapped ? 16 : 64);
  if (plan.tile_m() >= 2 * shape.m && !smallest) return false;
  if (shares && (shape.m <= 32 || plan.splits > 2)) return false;
  if (shape.m <= plan.tile_m() * (plan.cluster_m - 1) || shape.n <= plan.tile_n() * (plan.cluster_n - 1)) return false;
  if (plan.cluster_n == 2 && shape.m < plan.tile_m()) return false;  // TMA is slow to fill the rows that x lacks
  if (!can_run(plan, shape)) return false;
  const GemmLayout layout = lay_out(plan, shape, sms);
  if (plan.swapped && shape.m > 600 && !layout.staged && !shape.must_swap) return false;
  const int64_t ctas = int64_t{layout.clusters} * plan.cluster_size();
  if (!layout.persistent && ctas > sms && plan.ctas_per_sm < shape.kernel(plan).most_ctas_per_sm()) return false;
  const int resident = (plan.splits == 6 ? sms * 3 / 4 : plan.usable_sms(sms)) * plan.ctas_per_sm;
  return plan.splits == 1 || (ctas <= resident && ceil_div<int64_t>(shape.k, kGemmStepK) >= 2 * plan.splits);
}

}  // namespace

GemmShape gemm_shape(const GemmProblem& problem) {
  const bool rows_aligned = problem.n % 8 == 0 && reinterpret_cast<uintptr_t>(problem.out) % 16 == 0;
  GemmShape shape{problem.m, problem.n, problem.k * element_bytes(problem.dtype)};
  shape.tma_output = rows_aligned && problem.out_dtype != FDOPS_FLOAT32;
  shape.format = format_of(problem);
  shape.must_swap = problem.scale_block && problem.scale_block.rows % widest_scale_span(shape.format) != 0;
  shape.fast_accum = problem.fast_accum && shape.format == GemmFormat::kE4m3;
  return shape;
}

GemmLayout lay_out(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const GemmKernel kernel = shape.kernel(plan);
  GemmLayout layout{};
  layout.clusters_m = kernel.grouped ? shape.row_tiles : ceil_div<int64_t>(shape.m, plan.tile_m() * plan.cluster_m);
  layout.clusters_n = ceil_div<int64_t>(shape.n, plan.tile_n() * plan.cluster_n);
  layout.band = kernel.grouped ? 1 : std::min(2048 / (plan.tile_m() * plan.cluster_m), layout.clusters_m);
  layout.staged = shape.tma_output && kernel.can_stage() && plan.splits <= (kernel.can_stage_splits() ? 2 : 1);
  // A tile of 16 tokens has little output to overlap with the next tile, and does better with the memory as stages.
  layout.persistent = layout.staged && plan.splits == 1 && (kernel.grouped || plan.tile_m() > 16);
  const int64_t units = int64_t{layout.clusters_m} * layout.clusters_n;
  const int resident = std::max(plan.usable_sms(sms) * plan.ctas_per_sm / plan.cluster_size(), 1);
  layout.clusters = std::min<int64_t>(units, layout.persistent ? resident : INT32_MAX);
  layout.alternates = layout.persistent && units > layout.clusters && shape.kernel(plan, true).exists();

  // A small tile gains a stage by staging its only output in them. A large one would just wait for its other warpgroup.
  const bool reuses_stages = !layout.persistent || (layout.clusters == units && kernel.most_ctas_per_sm() == 2);
  const int stage_bytes = kernel.stage_bytes();
  const int staging_bytes = reuses_stages ? 0 : kernel.staging_bytes();
  const int budget = shared_budget(kernel, plan.ctas_per_sm);
  layout.stages = layout.most_stages = std::min((budget - staging_bytes) / stage_bytes, kGemmMaxStages);
  layout.ctas_per_sm = plan.ctas_per_sm;
  if (shape.m <= 16 && plan.tile_m() == 16 && plan.ctas_per_sm == 2) {
    // The smallest tile has registers for a third CTA, which spares a large weight a second wave.
    if (plan.tile_n() == 64 && units * plan.cluster_size() > 2 * sms) layout.ctas_per_sm = 3;
    const int wanted = layout.ctas_per_sm == 3 ? shared_budget(kernel, 3) / stage_bytes : enough_stages(plan, shape);
    layout.stages = std::min(layout.most_stages, wanted);
  }
  layout.partial_pitch = plan.tile_n() + (plan.swapped ? 4 : 8);  // no bank conflicts either way
  layout.staging_offset = reuses_stages ? 0 : layout.stages * stage_bytes;
  layout.control_offset = layout.stages * stage_bytes + staging_bytes;
  layout.shared_bytes = layout.control_offset + kernel.control_bytes();

  const bool groups_fit_tiles = plan.tile_m() < (shape.must_swap ? 64 : 128);  // any size of group takes the tallest
  layout.streams_weights = kernel.grouped ? groups_fit_tiles : layout.clusters_m == 1;
  layout.prefetch = choose_prefetch(plan, shape);
  layout.early_steps = early_steps(plan, shape);
  return layout;
}

cuda::TileScheduler tile_scheduler(const GemmPlan& plan, const GemmShape& shape, const GemmLayout& layout,
                                   const cuda::RowTiles& row_tiles) {
  const int last_m = std::max<int>(shape.m - plan.tile_m(), 0);
  const int last_n = std::max<int>(shape.n - plan.tile_n(), 0);
  // The columns that share a block scale must not straddle two blocks.
  const int n_alignment = has_block_scales(shape.format) ? shape.kernel(plan).scale_span() : 1;
  const cuda::TileAxis m{plan.tile_m(), plan.cluster_m / 2, last_m};
  const cuda::TileAxis n{plan.tile_n(), plan.cluster_n / 2, round_up(last_n, n_alignment)};
  return {static_cast<int>(shape.m), m, n, layout.clusters_m, layout.clusters_n, layout.band, row_tiles};
}

bool can_run(const GemmPlan& plan, const GemmShape& shape) {
  const auto is_within = [](int count, int64_t most) { return count >= 1 && count <= most; };
  const GemmKernel kernel = shape.kernel(plan);
  if (!std::count(std::begin(kGemmTiles), std::end(kGemmTiles), plan.tile) || !kernel.exists()) return false;
  if (shape.must_swap && !plan.swapped) return false;
  if (!is_within(plan.cluster_m, 2) || !is_within(plan.cluster_n, 2)) return false;
  if (plan.tile_m() % (8 * plan.cluster_n) != 0) return false;  // each CTA loads whole groups of eight rows
  return is_within(plan.splits, kGemmMaxCluster / (plan.cluster_m * plan.cluster_n)) &&
         plan.splits <= ceil_div<int64_t>(shape.k, kGemmStepK) &&
         is_within(plan.ctas_per_sm, kernel.most_ctas_per_sm());
}

std::vector<GemmPlan> gemm_candidates(const GemmShape& shape, int sms) {
  std::multimap<double, GemmPlan> by_time;
  for (const GemmTile tile : kGemmTiles) {
    for (const bool swapped : {false, true}) {
      for (const auto& [cluster_m, cluster_n] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
        for (const int splits : {1, 2, 3, 4, 6, 8}) {
          for (const int ctas_per_sm : {1, 2}) {
            const GemmPlan plan{tile, swapped, cluster_m, cluster_n, splits, ctas_per_sm};
            if (is_worth_trying(plan, shape, sms)) by_time.emplace(estimated_microseconds(plan, shape, sms), plan);
          }
        }
      }
    }
  }
  std::vector<GemmPlan> plans;
  for (const auto& entry : by_time) plans.push_back(entry.second);
  return plans;
}

// Ranking the candidates takes the host longer than a small GEMM takes the card.
GemmPlan choose_gemm_plan(const GemmShape& shape, int sms) {
  thread_local std::map<std::tuple<int64_t, int64_t, int64_t, bool, GemmFormat, bool, bool, int>, GemmPlan> remembered;
  const std::tuple key{shape.m,      shape.n,         shape.k,          shape.tma_output,
                       shape.format, shape.must_swap, shape.fast_accum, sms};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kRememberedShapes) remembered.clear();
  return remembered[key] = gemm_candidates(shape, sms).front();
}

// With few rows in a group the weights are wgmma's rows, so that no group is padded to 64.
int choose_grouped_tile_m(const GemmShape& shape, int rows) {
  for (const int tile_m : {16, 32, 64}) {
    if (rows <= tile_m && GemmKernel{shape.format, {128, tile_m}, true, true}.exists()) return tile_m;
  }
  return shape.must_swap ? 64 : 128;
}

// One CTA on each SM keeps enough loads in flight, and leaves room for the next kernel to start.
GemmPlan choose_grouped_plan(const GemmShape& shape, int tile_m, int sms) {
  if (tile_m < 128) {
    GemmPlan plan{{128, tile_m}, true, 1, 1, 1, 1};
    if (!shape.kernel(plan).can_split()) return plan;
    const int64_t tiles = shape.row_tiles * ceil_div<int64_t>(shape.n, plan.tile_n());
    for (const int splits : {4, 2}) {
      plan.splits = splits;
      if (tiles * splits <= plan.usable_sms(sms) && shape.k >= 4 * splits * kGemmStepK) return plan;
    }
    plan.splits = 1;
    return plan;
  }
  // The wider tile loads a sixth less for each product, which is worth some padding, unless K is so short that the
  // output sets the pace.
  GemmPlan plan{{128, 192}, false, 1, 1, 1, 1};
  const bool pads_too_much = round_up<int64_t>(shape.n, 192) * 10 > round_up<int64_t>(shape.n, 128) * 11;
  if (pads_too_much || shape.k < 8 * kGemmStepK || !shape.kernel(plan).exists()) plan.tile = {128, 128};
  if (ceil_div<int64_t>(shape.n, plan.tile_n()) % 2 == 0) plan.cluster_n = 2;
  return plan;
}

}  // namespace fdops
