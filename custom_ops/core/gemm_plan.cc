#include "core/gemm_plan.h"

#include <algorithm>

namespace fdops {
namespace {

constexpr int kSharedBytesPerSm = 228 * 1024, kReservedBytesPerCta = 1024;

double estimated_microseconds(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const GemmLayout layout = lay_out(plan, shape, sms);
  const int64_t tiles = int64_t{layout.clusters_m} * layout.clusters_n * plan.cluster_size();
  const int64_t waves = ceil_div<int64_t>(tiles, sms), steps = ceil_div<int64_t>(shape.k, kGemmStepK * plan.splits);
  const double area = plan.tile.rows * plan.tile.columns;
  const double math = plan.tile.rows * std::max(plan.tile.columns, 32 + plan.tile.columns / 2) / 48e3;
  const double loads = (plan.tile_m() / plan.cluster_n + plan.tile_n() / plan.cluster_m) * 128 / 45e3;
  const double epilogue = layout.persistent ? area / 32e3 : area / 12e3 + 0.1 * plan.splits;
  return waves * (steps * std::max(math, loads) + epilogue) + 0.05 * plan.cluster_size();
}

}  // namespace

GemmLayout lay_out(const GemmPlan& plan, const GemmShape& shape, int sms) {
  GemmLayout layout{};
  layout.clusters_m = ceil_div<int64_t>(shape.m, plan.tile_m() * plan.cluster_m);
  layout.clusters_n = ceil_div<int64_t>(shape.n, plan.tile_n() * plan.cluster_n);
  layout.band = std::min(2048 / (plan.tile_m() * plan.cluster_m), layout.clusters_m);
  layout.persistent =
      shape.tma_output && !plan.swapped && plan.splits == 1 && plan.tile.columns >= kGemmMinPersistentColumns;
  layout.clusters = layout.clusters_m * layout.clusters_n;
  if (layout.persistent) {
    layout.clusters = std::clamp(sms * plan.tile.ctas_per_sm() / plan.cluster_size(), 1, layout.clusters);
  }

  const int stage_bytes = (plan.tile.rows + plan.tile.columns) * kGemmStepK;
  const int staging_bytes = layout.persistent ? plan.tile.warpgroups() * 64 * plan.tile.columns * 2 : 0;
  const int budget = kSharedBytesPerSm / plan.tile.ctas_per_sm() - kReservedBytesPerCta - kGemmControlBytes;
  layout.stages = std::min((budget - staging_bytes) / stage_bytes, kGemmMaxStages);
  layout.partial_pitch = plan.tile_n() + (plan.swapped ? 4 : 8);  // no bank conflicts either way
  layout.staging_offset = layout.stages * stage_bytes;
  layout.control_offset = layout.staging_offset + staging_bytes;
  layout.shared_bytes = layout.control_offset + kGemmControlBytes;
  const double step_megabytes = 1e-6 * kGemmStepK * shape.n * plan.splits;
  layout.streams_weights = layout.clusters_m == 1;
  layout.prefetch_steps = plan.tile.ctas_per_sm() == 2 ? std::min(4 / step_megabytes + .5, 16.) : 0;
  layout.early_steps = 2 / step_megabytes + .5;
  return layout;
}

bool is_valid(const GemmPlan& plan, int64_t k) {
  const auto is_one_or_two = [](int count) { return count == 1 || count == 2; };
  return std::count(std::begin(kGemmTiles), std::end(kGemmTiles), plan.tile) && is_one_or_two(plan.cluster_m) &&
         is_one_or_two(plan.cluster_n) && plan.splits >= 1 &&
         plan.splits <= kGemmMaxCluster / (plan.cluster_m * plan.cluster_n) &&
         plan.splits <= ceil_div<int64_t>(k, kGemmStepK);
}

namespace {

template <typename Visit>
void for_each_candidate(const GemmShape& shape, int sms, Visit visit) {
  for (const GemmTile tile : kGemmTiles) {
    for (const bool swapped : {false, true}) {
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        for (const int pairing : {0, 1, 2}) {
          const GemmPlan plan{tile, swapped, 1 + pairing % 2, 1 + pairing / 2, splits};
          const int64_t tiles_m = ceil_div<int64_t>(shape.m, plan.tile_m());
          const int64_t tiles_n = ceil_div<int64_t>(shape.n, plan.tile_n());
          if (tiles_m < plan.cluster_m || tiles_n < plan.cluster_n) continue;
          if (splits > 1 && tiles_m * tiles_n * splits > 2 * sms) continue;
          if (is_valid(plan, shape.k)) visit(plan, estimated_microseconds(plan, shape, sms));
        }
      }
    }
  }
}

}  // namespace

std::vector<GemmPlan> gemm_candidates(const GemmShape& shape, int sms) {
  std::vector<std::pair<double, GemmPlan>> timed;
  for_each_candidate(shape, sms, [&](const GemmPlan& plan, double time) { timed.emplace_back(time, plan); });
  std::stable_sort(timed.begin(), timed.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<GemmPlan> plans;
  for (const auto& entry : timed) plans.push_back(entry.second);
  return plans;
}

GemmPlan choose_gemm_plan(const GemmShape& shape, int sms) { return gemm_candidates(shape, sms).front(); }

}  // namespace fdops
