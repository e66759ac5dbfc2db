// Estimates of how long the Hopper GEMM takes with a plan.
//
// The constants were fitted on an H100 SXM, to the times of many plans on random shapes, so that the least estimate
// picks a fast plan. They rank plans better than they predict times. With few tokens each plan was timed twice: between
// other GEMMs, and behind a norm, as in a model's layer.
#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ops/gemm/plan.h"

namespace fdops {
namespace {

// Tends to the largest of the values as `power` grows.
double soft_maximum(std::initializer_list<double> values, double power) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return std::pow(sum, 1 / power);
}

// Its functions return microseconds.
class Estimate {
 public:
  Estimate(const GemmPlan& plan, const GemmShape& shape, int sms)
      : plan_(plan), shape_(shape), sms_(sms), layout_(lay_out(plan, shape, sms)) {}

  double total() const { return start() + main_loop() + rounds_ * epilogue(); }

 private:
  double few_or_many(double with_few_tokens, double with_many) const {
    return shape_.m <= kGemmFewTokens ? with_few_tokens : with_many;
  }

  // CTAs start while the previous kernel still runs, if it leaves them room. Those that share loads wait for each
  // other.
  double start() const {
    const double sharing = plan_.cluster_n == 2   ? few_or_many(0.35, 0.198)
                           : plan_.cluster_m == 2 ? few_or_many(0.262, 0.0897)
                                                  : 0;
    if (paired_) return sharing + (tiles_ > sms_ ? few_or_many(0.207, 0.527) : 0);
    return sharing + (2 * tiles_ <= sms_ ? few_or_many(0.355, 0.15) : few_or_many(0.344, 0.471));
  }

  double main_loop() const {
    const double loop = soft_maximum({steps_ * step(), memory()}, few_or_many(2.66, 4.75)) + rereads();

    // The largest calls run at the card's power limit. There it pays to fill the last wave, and to load less from L2.
    const double products = 1e-9 * shape_.m * shape_.n * shape_.k;
    const double size = products / (products + 20);
    const double rows_loaded = tokens_ / plan_.cluster_n + double(plan_.tile_n()) / plan_.cluster_m;
    const double l2_megabytes = 1e-6 * kGemmStepK * steps_ * tiles_ * rows_loaded;

    const double unswapped = !plan_.swapped && !one_wave_ ? 0.0217 : 0;
    // While a norm's CTAs still hold some SMs, two of a GEMM's may land on one of the others.
    const double crowding =
        paired_ && one_wave_ && tiles_ + 2 * shape_.m > sms_ ? few_or_many(0.046, 0.0177) * tiles_ / sms_ : 0;
    const double stalls = few_or_many(0.269, 0.323) / layout_.most_stages + 0.177 * size * idle_ + unswapped + crowding;
    return (1 + stalls) * loop + 0.0198 * size * l2_megabytes;
  }

  // One step of all the tiles of an SM. Its CTAs share the tensor cores and the link to L2, but wait for wgmma and for
  // memory side by side.
  double step() const {
    const double multiplying = thousand_sums() * area_ * (1 + 0.00618 * area_);
    const double loading = few_or_many(0.000883, 0.000952) * (tokens_ + plan_.tile_n());
    const double latency = 0.846 / layout_.most_stages;
    return soft_maximum(
        {tiles_per_sm_ * multiplying, tiles_per_sm_ * loading, rounds_ * wgmma_wait(), rounds_ * latency}, 6);
  }

  // Three warpgroups leave the tensor cores fewer gaps than two.
  double thousand_sums() const {
    if (!has_block_scales(kernel_.format)) return plan_.tile.warpgroups() == 3 ? 0.0131 : few_or_many(0.0076, 0.0136);
    return plan_.swapped ? few_or_many(0.0477, 0.0285)
                         : few_or_many(0.0111, 0.0122) + 0.000209 * (kernel_.column_scales() - 1);
  }

  double wgmma_wait() const {
    if (has_block_scales(kernel_.format)) return plan_.swapped ? few_or_many(0.0919, 0.175) : few_or_many(0.105, 0.143);
    return !promotes(kernel_.format) || kernel_.pairs_steps() ? few_or_many(0.0591, 0.0756)
                                                              : few_or_many(0.148, 0.0807);
  }

  // Memory serves each group of SMs at about the same rate, so it stays busy only while they have equal work.
  double memory() const {
    const auto imbalance = [&] {
      if (!one_wave_) return few_or_many(0.403, 0.441) * idle_;
      // Some CTAs start early, on whichever SMs the previous kernel left free.
      if (!paired_) return 2 * tiles_ > sms_ ? few_or_many(0.386, 0.183) * idle_ : 0;
      // Where those are few, one of them gets two CTAs.
      return idle_ < 1. / 6 && !clustered_ ? few_or_many(0.0534, 0.0256) : 0;
    };
    const double first_reads = 0.274 * (x_megabytes_ + weight_megabytes_);
    return first_reads * (1 + imbalance()) + 0.0235 * weight_megabytes_ * (layout_.clusters_m - 1);
  }

  // An operand costs more with each further cluster that reads it. Without clusters, neighbouring CTAs read the same
  // weights, which costs less.
  double rereads() const {
    const bool lone_warpgroup = !paired_ && plan_.tile.warpgroups() == 1;
    const double by_tile = paired_ && one_wave_ ? 0
                           : lone_warpgroup     ? few_or_many(0.00961, 0.04)
                                                : few_or_many(0.00355, 0.0241);
    const double by_cluster = plan_.cluster_m == 2 ? 0.0179 : clustered_ ? few_or_many(0.0369, 0.0364) : 0;
    const double of_weights = (by_tile + by_cluster) * std::pow(4096. / shape_.n, 0.408);
    const double of_x = plan_.cluster_m == 2 ? 0.104 : 0.0774;
    return of_weights * weight_megabytes_ * std::log2(std::min(layout_.clusters_m, 8)) +
           of_x * x_megabytes_ * std::log2(layout_.clusters_n);
  }

  double epilogue() const {
    const double second_slab = plan_.tile.rows == 256 ? 0.585 : 0;
    if (!layout_.staged) {
      const double stores = few_or_many(0.0923, 0.268) * tokens_ * plan_.tile_n() / 1e3;
      return 0.252 + few_or_many(0.128, 0.0192) * area_ + stores + few_or_many(0.0444, 0.248) * plan_.splits +
             second_slab;
    }
    const bool narrow_boxes = !plan_.swapped && plan_.tile.columns % 32 != 0;
    const double store = layout_.alternates ? 0.053
                         : narrow_boxes     ? few_or_many(0.0454, 0.106)
                                            : few_or_many(0.0431, 0.087);
    const double other_split = plan_.splits == 2 ? few_or_many(0.475, 0.651) + few_or_many(0.0803, 0.0744) * area_ : 0;
    return store * area_ + other_split + second_slab;
  }

  const GemmPlan& plan_;
  const GemmShape& shape_;
  const int sms_;
  const GemmLayout layout_;
  const GemmKernel kernel_ = shape_.kernel(plan_);
  const bool paired_ = plan_.ctas_per_sm == 2;
  const bool clustered_ = plan_.cluster_size() > 1;
  const double tiles_ = double(layout_.clusters_m) * layout_.clusters_n * plan_.cluster_size();
  const double tiles_per_sm_ = std::ceil(tiles_ / plan_.usable_sms(sms_));
  const bool one_wave_ = tiles_per_sm_ == 1;
  const double idle_ = 1 - tiles_ / sms_ / tiles_per_sm_;  // the share of the SMs' time
  const double rounds_ = std::ceil(tiles_per_sm_ / layout_.ctas_per_sm);
  const double steps_ = ceil_div<int64_t>(shape_.k, kGemmStepK* plan_.splits);
  const double area_ = plan_.tile.area() / 1e3;
  const double tokens_ = std::min<int64_t>(shape_.m, plan_.tile_m());  // in a tile
  const double x_megabytes_ = 1e-6 * shape_.m * shape_.k;
  const double weight_megabytes_ = 1e-6 * shape_.n * shape_.k;
};

}  // namespace

double estimated_microseconds(const GemmPlan& plan, const GemmShape& shape, int sms) {
  return Estimate(plan, shape, sms).total();
}

}  // namespace fdops
