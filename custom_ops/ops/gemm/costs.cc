// Estimates of how long the Hopper GEMM takes with a plan.
//
// The constants are microseconds. They were fitted on an H100 SXM, to the times of many plans on random shapes, so that
// the least estimate picks a fast plan. They rank plans better than they predict times.
#include <algorithm>
#include <cmath>

#include "ops/gemm/plan.h"

namespace fdops {
namespace {

// Tends to the larger of the two as `power` grows.
double soft_maximum(double a, double b, double power) {
  return std::pow(std::pow(a, power) + std::pow(b, power), 1 / power);
}

class Estimate {
 public:
  Estimate(const GemmPlan& plan, const GemmShape& shape, int sms)
      : plan_(plan), shape_(shape), sms_(sms), layout_(lay_out(plan, shape, sms)) {}

  // Reading the weights sets the pace.
  double with_few_tokens() const {
    // CTAs on one SM share its tensor cores and its link to L2, but wait for wgmma and for memory side by side.
    const double crowding = paired_ ? 0.0763 * std::min(tiles_ / sms_, 1.) : 0;
    const double by_area = 0.0165 * (1 + 0.01 * further_column_scales());
    const double work = std::max(by_area * area_, 0.00116 * (tokens_ + plan_.tile_n()));
    const double promotion = has_block_scales(shape_.format) ? 1.145 : 1;
    const double waits = std::max(promotion * (0.125 + 0.0112 * area_ / warpgroups()), 1.02 / layout_.most_stages);
    const double on_chip = steps_ * std::max((tiles_per_sm_ + crowding) * work, rounds_ * waits);

    // In a model's layer, much of a small weight is prefetched, and the CTAs have started, before they are needed.
    const bool prefetched = shape_.m <= 16 && weight_megabytes_ < 12;
    const double memory = (prefetched ? 0.25 : 0.292) * (x_megabytes_ + weight_megabytes_ + 1e-6 * shape_.m * shape_.n);
    const double loop = soft_maximum(on_chip, memory, 8) + 0.0782 * weight_rereads();

    // CTAs that share loads wait for each other, which shows when they have few stages.
    const double sharing = shares_ ? 0.1 + (paired_ ? 0.08 : 0) * loop + 0.222 * memory / layout_.most_stages : 0;
    const double uneven = plan_.splits == 3 ? 0.0521 * memory : 0;
    const double start = !paired_ ? 0.638 : tiles_ > sms_ && !prefetched ? 0.436 : 0;
    const double by_tma = (plan_.tile.columns % 32 ? 0.076 : 0.0637) * area_ + (plan_.swapped ? 0.016 * loop : 0);
    const double by_split = plan_.tile_m() == 16 ? 0.1 : plan_.swapped ? 0.142 : 0.195;
    const double by_partials = 0.137 * area_ + 0.234e-3 * tokens_ * plan_.tile_n() + by_split * plan_.splits;
    return start + loop + sharing + uneven + rounds_ * (layout_.persistent ? by_tma : by_partials);
  }

  // The tensor cores set the pace, and in the largest calls the card's power limit.
  double with_many_tokens() const {
    const double work = std::max(by_area_with_many_tokens() * area_, 0.00101 * (tokens_ + plan_.tile_n()));
    const double wgmma_wait = (promotes(kernel_.format) ? 1 : 0.712) * (0.144 + 0.00854 * area_ / warpgroups());
    const double waits = std::max(wgmma_wait, 1.07 / layout_.most_stages);
    const double on_chip = steps_ * std::max(tiles_per_sm_ * work, rounds_ * waits);

    const double memory = 0.293 * (x_megabytes_ + weight_megabytes_);
    const double rereads = 0.0552 * (weight_rereads() + x_megabytes_ * std::log2(layout_.clusters_n));
    const double loop = soft_maximum(on_chip, memory, 2.5) + rereads;

    // The larger the call, the more it pays to fill the last wave, and to load less from L2.
    const double products = 1e-9 * shape_.m * shape_.n * shape_.k;
    const double size = products / (products + 20);
    const double idle = 1 - tiles_ / sms_ / tiles_per_sm_;
    const double padding = double(layout_.clusters_m) * plan_.cluster_m * plan_.tile_m() / shape_.m - 1;
    const double waste = 0.418 * size * idle + (shape_.m > 128 ? 0.112 * padding : 0);
    const double rows_loaded = tokens_ / plan_.cluster_n + double(plan_.tile_n()) / plan_.cluster_m;
    const double l2_megabytes = 1e-6 * kGemmStepK * steps_ * tiles_ * rows_loaded;
    const double from_l2 = 0.0129 * (size + (shape_.m > 800 && tiles_per_sm_ > 1)) * l2_megabytes;

    const double lockstep =
        (paired_ || plan_.tile.rows == 256 ? 0.0395 * loop : 0) + 0.508 * memory / layout_.most_stages;
    const double sharing = shares_ ? (plan_.cluster_n == 2 ? 0.52 : 0.146) + lockstep : 0;
    const double start = !paired_ ? 0.697 : tiles_ > sms_ ? 1.03 : 0;
    return start + (1 + waste) * loop + from_l2 + sharing + rounds_ * epilogue();
  }

 private:
  int warpgroups() const { return plan_.tile.warpgroups(); }

  int further_column_scales() const {
    return has_block_scales(shape_.format) && !plan_.swapped ? kernel_.column_scales() - 1 : 0;
  }

  // The weights cost more with each further cluster that reads them.
  double weight_rereads() const { return weight_megabytes_ * std::log2(std::min(layout_.clusters_m, 8)); }

  // A step, for each thousand sums. Three warpgroups leave the tensor cores fewer gaps than two.
  double by_area_with_many_tokens() const {
    if (!has_block_scales(shape_.format)) return warpgroups() == 3 ? 0.0171 : 0.0178;
    return plan_.swapped ? 0.0218 : 0.0161 + 0.000062 * further_column_scales();
  }

  double epilogue() const {
    if (!layout_.persistent) return 0.336e-3 * tokens_ * plan_.tile_n() + 0.711 * plan_.splits;
    const double store = plan_.swapped ? 0.111 : plan_.tile.columns % 32 ? 0.118 : 0.096;
    return (layout_.alternates ? store - 0.0521 : store) * area_;
  }

  const GemmPlan& plan_;
  const GemmShape& shape_;
  const int sms_;
  const GemmLayout layout_;
  const GemmKernel kernel_ = shape_.kernel(plan_);
  const bool paired_ = plan_.ctas_per_sm == 2;
  const bool shares_ = plan_.cluster_m * plan_.cluster_n > 1;
  const double tiles_ = double(layout_.clusters_m) * layout_.clusters_n * plan_.cluster_size();
  const double tiles_per_sm_ = std::ceil(tiles_ / plan_.usable_sms(sms_));
  const double rounds_ = std::ceil(tiles_per_sm_ / layout_.ctas_per_sm);
  const double steps_ = ceil_div<int64_t>(shape_.k, kGemmStepK* plan_.splits);
  const double area_ = plan_.tile.area() / 1e3;
  const double tokens_ = std::min<int64_t>(shape_.m, plan_.tile_m());  // in a tile
  const double x_megabytes_ = 1e-6 * shape_.m * shape_.k;
  const double weight_megabytes_ = 1e-6 * shape_.n * shape_.k;
};

}  // namespace

double estimated_microseconds(const GemmPlan& plan, const GemmShape& shape, int sms) {
  const Estimate estimate(plan, shape, sms);
  return shape.m <= kGemmFewTokens ? estimate.with_few_tokens() : estimate.with_many_tokens();
}

}  // namespace fdops
