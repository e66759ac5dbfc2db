// Checks the Hopper GEMM's plans and the tile scheduler on random shapes, and prints what is wrong.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "ops/gemm/costs.cc"
#include "ops/gemm/plan.cc"

namespace {

using namespace fdops;
using cuda::GroupRows;
using cuda::Tile;

constexpr int kSms = 132;
constexpr GemmFormat kFormats[] = {GemmFormat::kE4m3,         GemmFormat::kE5m2,    GemmFormat::kBlocks,
                                   GemmFormat::kNarrowBlocks, GemmFormat::kFloat16, GemmFormat::kBfloat16};

std::mt19937 generator(0);

int log_uniform(int most) { return std::exp(std::uniform_real_distribution<>(0, std::log(most + 1.))(generator)); }

void require(bool holds, const char* what, const GemmShape& shape, const GemmPlan& plan = {}) {
  if (holds) return;
  std::fprintf(stderr, "%s: shape %ldx%ldx%ld, format %d, tile %dx%d, swapped %d\n", what, shape.m, shape.n, shape.k,
               static_cast<int>(shape.format), plan.tile.rows, plan.tile.columns, plan.swapped);
  std::exit(1);
}

GemmShape random_shape() {
  GemmShape shape{log_uniform(3000), log_uniform(3000), log_uniform(20000)};
  shape.tma_output = generator() % 4 > 0;
  if (shape.tma_output) shape.n = round_up<int64_t>(shape.n, 8);
  shape.format = kFormats[generator() % std::size(kFormats)];
  shape.must_swap = has_block_scales(shape.format) && generator() % 2;
  shape.fast_accum = shape.format == GemmFormat::kE4m3 && generator() % 2;
  return shape;
}

void check_memory(const GemmPlan& plan, const GemmShape& shape) {
  const GemmLayout layout = lay_out(plan, shape, kSms);
  const GemmKernel kernel = shape.kernel(plan, layout.alternates);
  require(can_run(plan, shape), "no kernel", shape, plan);
  require(layout.staged || kernel.can_split(), "no epilogue", shape, plan);
  require(layout.stages >= 3, "too few stages", shape, plan);
  require((layout.shared_bytes + 1024) * layout.ctas_per_sm <= 228 * 1024, "too much shared memory", shape, plan);

  const int warpgroups = plan.tile.warpgroups();
  const int passed_bytes = plan.splits == 2 ? ceil_div(warpgroups, 2) * plan.tile.area() / warpgroups * 4 : 0;
  const int epilogue_bytes =
      layout.staged ? kernel.staging_bytes() + passed_bytes : plan.tile_m() * layout.partial_pitch * 4;
  require(layout.staging_offset + epilogue_bytes <= layout.control_offset, "sums do not fit", shape, plan);
}

// Each row must meet every column, with its own group's weight. A row of no group is -1, and must meet none.
void check_coverage(const GemmPlan& plan, const GemmShape& shape, const cuda::RowTiles& row_tiles,
                    const std::vector<int>& group_of_row) {
  const cuda::TileScheduler tiles = tile_scheduler(plan, shape, lay_out(plan, shape, kSms), row_tiles);
  std::vector<std::vector<std::pair<int, int>>> spans(shape.m);
  for (int unit = 0; unit < tiles.units(tiles.is_grouped()); ++unit) {
    for (int rank = 0; rank < plan.cluster_m * plan.cluster_n; ++rank) {
      const Tile tile = tiles.tile(tiles.is_grouped(), unit, rank % plan.cluster_m, rank / plan.cluster_m);
      require(tile.m >= 0 && tile.m < tile.end_m && tile.n >= 0 && tile.n < shape.n, "an empty tile", shape, plan);
      const int span = has_block_scales(shape.format) ? shape.kernel(plan).scale_span() : 1;
      require(tile.n % span == 0, "straddles a block", shape, plan);
      for (int m = tile.m; m < std::min(tile.m + plan.tile_m(), tile.end_m); ++m) {
        require(tile.group == group_of_row.at(m), "another group's row", shape, plan);
        spans[m].emplace_back(tile.n, tile.n + plan.tile_n());
      }
    }
  }
  for (int m = 0; m < shape.m; ++m) {
    std::sort(spans[m].begin(), spans[m].end());
    int covered = 0;
    for (const auto& [first, end] : spans[m]) covered = first <= covered ? end : covered;
    require(group_of_row[m] < 0 || covered >= shape.n, "a gap", shape, plan);
  }
}

void check_dense(const GemmShape& shape) {
  const std::vector<GemmPlan> plans = gemm_candidates(shape, kSms);
  require(!plans.empty(), "no plan", shape);
  for (const GemmPlan& plan : plans) check_memory(plan, shape);
  for (const GemmPlan& plan : {plans.front(), plans[generator() % plans.size()]}) {
    check_coverage(plan, shape, {}, std::vector<int>(shape.m));
  }
}

void check_grouped(GemmShape shape) {
  if (shape.format == GemmFormat::kE5m2) return;
  shape.n = round_up<int64_t>(shape.n, 16);
  shape.tma_output = true;
  shape.fast_accum = false;
  const int most_rows = log_uniform(400);
  const int tile_m = choose_grouped_tile_m(shape, most_rows / 2);
  const int groups = log_uniform(20);
  std::vector<GroupRows> list;
  std::vector<int> group_of_row;
  for (int group = 0; group < groups; ++group) {
    const int end = group_of_row.size() + generator() % (most_rows + 1);
    for (int m = group_of_row.size(); m < end; m += tile_m) list.push_back({group, m, std::min(m + tile_m, end)});
    group_of_row.resize(end, group);
  }
  const int count = list.size();
  list.resize(count + 2);
  group_of_row.resize(group_of_row.size() + 5, -1);
  shape.m = group_of_row.size();
  shape.row_tiles = list.size();
  const GemmPlan plan = choose_grouped_plan(shape, tile_m, kSms);
  require(plan.tile_m() == tile_m, "another height", shape, plan);
  check_memory(plan, shape);
  check_coverage(plan, shape, {list.data(), &count, shape.row_tiles, tile_m, groups}, group_of_row);
}

}  // namespace

int main() {
  for (int i = 0; i < 2000; ++i) {
    check_dense(random_shape());
    check_grouped(random_shape());
  }
}
