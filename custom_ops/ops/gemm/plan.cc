#include "ops/gemm/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace fdops {
namespace {

constexpr int kSharedBytesPerSm = 228 * 1024, kReservedBytesPerCta = 1024;
constexpr size_t kRememberedShapes = 4096;

// A cluster stays within one group of SMs, so clusters of more than two leave some unused.
int usable_sms(const GemmPlan& plan, int sms) { return plan.cluster_size() > 2 ? sms - sms / 8 : sms; }

bool is_worth_trying(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const bool few_tokens = shape.m <= 32, shares = plan.cluster_m * plan.cluster_n > 1;
  const bool smallest = plan.tile_m() == (plan.swapped ? 16 : 64);
  if (plan.tile_m() >= 2 * shape.m && !smallest) return false;
  if (shares && (few_tokens || plan.splits > 2)) return false;
  if (shape.m <= plan.tile_m() * (plan.cluster_m - 1) || shape.n <= plan.tile_n() * (plan.cluster_n - 1)) return false;
  if (!can_run(plan, shape)) return false;
  const GemmLayout layout = lay_out(plan, shape, sms);
  if (plan.swapped && shape.m > 600 && !layout.persistent && !shape.must_swap) return false;
  const int64_t ctas = int64_t{layout.clusters} * plan.cluster_size();
  if (!layout.persistent && ctas > sms && plan.ctas_per_sm < shape.kernel(plan).most_ctas_per_sm()) return false;
  const int resident = (plan.splits == 6 ? sms * 3 / 4 : usable_sms(plan, sms)) * plan.ctas_per_sm;
  return plan.splits == 1 || (ctas <= resident && ceil_div<int64_t>(shape.k, kGemmStepK) >= 2 * plan.splits);
}

// The constants are microseconds, fitted on an H100 SXM so that the least estimate picks a fast plan. They rank plans
// better than they predict times.
double estimated_microseconds(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const GemmLayout layout = lay_out(plan, shape, sms);
  const bool paired = plan.ctas_per_sm == 2, shares = plan.cluster_m * plan.cluster_n > 1;
  const double tiles = double(layout.clusters_m) * layout.clusters_n * plan.cluster_size();
  const double tiles_per_sm = std::ceil(tiles / usable_sms(plan, sms));
  const double rounds = std::ceil(tiles_per_sm / plan.ctas_per_sm);
  const double area = plan.tile.area() / 1e3, tokens = std::min<int64_t>(shape.m, plan.tile_m());

  // CTAs on one SM share its tensor cores and its link to L2, but wait for wgmma and for memory side by side.
  const double crowding = paired ? 0.0763 * std::min(tiles / sms, 1.) : 0;
  const bool has_blocks = has_block_scales(shape.format);
  const int column_scales = has_blocks && !plan.swapped ? shape.kernel(plan).column_scales() : 1;
  const double by_area = 0.0165 * (1 + 0.01 * (column_scales - 1));
  const double work = std::max(by_area * area, 0.00116 * (tokens + plan.tile_n()));
  const double promotion = has_blocks ? 1.145 : 1;
  const double waits = std::max(promotion * (0.125 + 0.0112 * area / plan.tile.warpgroups()), 1.02 / layout.stages);
  const double steps = ceil_div<int64_t>(shape.k, kGemmStepK * plan.splits);
  const double on_chip = steps * std::max((tiles_per_sm + crowding) * work, rounds * waits);

  // The weights cost more with each further cluster that reads them.
  const double x_megabytes = 1e-6 * shape.m * shape.k, weight_megabytes = 1e-6 * shape.n * shape.k;
  const double memory = 0.292 * (x_megabytes + weight_megabytes) + 0.292e-6 * shape.m * shape.n;
  const double rereads =
      (shape.m <= 128 ? 0.0782 : 0.0464) * weight_megabytes * std::log2(std::min(layout.clusters_m, 8));
  const double loop = std::pow(std::pow(on_chip, 8) + std::pow(memory, 8), 1. / 8) + rereads;

  const double by_tma = (plan.tile.columns % 32 ? 0.076 : 0.0637) * area;
  const double by_partials =
      0.137 * area + 0.234e-3 * tokens * plan.tile_n() + (plan.swapped ? 0.142 : 0.195) * plan.splits;
  const double start = (!paired ? 0.638 : tiles > sms ? 0.436 : 0) + (shares ? 0.1 : 0);
  const double uneven = plan.splits == 3 ? 0.0521 * memory : 0;
  // CTAs that share loads wait for each other, which shows when they have few stages.
  const double lockstep = !shares ? 0 : paired ? 0.08 : plan.tile.rows == 256 ? 0.04 : 0;
  const double late_loads = shares ? 0.222 * memory / layout.stages : 0;
  // With many tokens and several waves, every row that a CTA loads from L2 shows in the time, so sharing them pays.
  const double rows_loaded = tokens / plan.cluster_n + double(plan.tile_n()) / plan.cluster_m;
  const double from_l2 = shape.m > 800 && tiles_per_sm > 1 ? 0.00026 * steps * tiles / sms * rows_loaded : 0;
  // A swapped tile stores shorter rows, so it has to save work to be chosen.
  const double short_rows = plan.swapped && layout.persistent ? 0.016 : 0;
  const double epilogues = rounds * (layout.persistent ? by_tma : by_partials);
  return start + (1 + lockstep + short_rows) * loop + late_loads + from_l2 + uneven + epilogues;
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
  layout.persistent = shape.tma_output && plan.splits == 1 && kernel.can_persist();
  const int64_t units = int64_t{layout.clusters_m} * layout.clusters_n;
  const int resident = std::max(usable_sms(plan, sms) * plan.ctas_per_sm / plan.cluster_size(), 1);
  layout.clusters = std::min<int64_t>(units, layout.persistent ? resident : INT32_MAX);
  layout.alternates = layout.persistent && units > layout.clusters && shape.kernel(plan, true).exists();

  // A small tile gains a stage by staging its only output in them. A large one would just wait for its other warpgroup.
  const bool reuses_stages = !layout.persistent || (layout.clusters == units && kernel.most_ctas_per_sm() == 2);
  const int stage_bytes = kernel.stage_bytes();
  const int staging_bytes = reuses_stages ? 0 : kernel.staging_bytes();
  const int budget = kSharedBytesPerSm / plan.ctas_per_sm - kReservedBytesPerCta - kernel.control_bytes();
  layout.stages = std::min((budget - staging_bytes) / stage_bytes, kGemmMaxStages);
  layout.partial_pitch = plan.tile_n() + (plan.swapped ? 4 : 8);  // no bank conflicts either way
  layout.staging_offset = reuses_stages ? 0 : layout.stages * stage_bytes;
  layout.control_offset = layout.stages * stage_bytes + staging_bytes;
  layout.shared_bytes = layout.control_offset + kernel.control_bytes();

  // Tuned on an H100 SXM. More prefetching delays the loads that the first steps wait for.
  const double step_megabytes = 1e-6 * kGemmStepK * shape.n * plan.splits * std::max(shape.row_tiles, 1);
  const double prefetch_megabytes = shape.m <= 64 ? 4 : shape.m <= 256 ? 2 : 0;
  const bool groups_fit_tiles = plan.tile_m() < (shape.must_swap ? 64 : 128);  // any size of group takes the tallest
  layout.streams_weights = kernel.grouped ? groups_fit_tiles : layout.clusters_m == 1;
  layout.prefetch_steps = std::min(prefetch_megabytes / step_megabytes + .5, 16.);
  layout.early_steps = 2 / step_megabytes + .5;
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
  thread_local std::map<std::tuple<int64_t, int64_t, int64_t, bool, GemmFormat, bool, int>, GemmPlan> remembered;
  const std::tuple key{shape.m, shape.n, shape.k, shape.tma_output, shape.format, shape.must_swap, sms};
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
      if (tiles * splits <= usable_sms(plan, sms) && shape.k >= 4 * splits * kGemmStepK) return plan;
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
