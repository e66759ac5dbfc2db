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

// In microseconds, unless a function says otherwise.
class Estimate {
 public:
  Estimate(const GemmPlan& plan, const GemmShape& shape, int sms)
      : plan_(plan), shape_(shape), sms_(sms), layout_(lay_out(plan, shape, sms)) {}

  double total() const { return start() + main_loop() + rounds_ * epilogue(); }

 private:
  double few_or_many(double with_few_tokens, double with_many) const {
    return shape_.m <= kGemmFewTokens ? with_few_tokens : with_many;
  }

  // In a model's layer, a small weight is in L2 and the CTAs have started by the time that the previous kernel ends.
  // That leaves the steps, which are slow with block scales, so many splits pay. Directly behind another GEMM, such a
  // plan can take half as long again as the best.
  bool only_steps_remain() const {
    return shape_.m <= 16 && weight_megabytes_ < 12 && has_block_scales(kernel_.format);
  }

  // CTAs start while the previous kernel still runs, if it leaves them room.
  double start() const {
    const double sharing = plan_.cluster_n == 2   ? few_or_many(0.358, 0.135)
                           : plan_.cluster_m == 2 ? few_or_many(0.321, 0.101)
                                                  : 0;
    if (paired_) return sharing + (tiles_ > sms_ && !only_steps_remain() ? few_or_many(0.319, 0.438) : 0);
    return sharing + (2 * tiles_ <= sms_ ? few_or_many(0.324, 0.122) : few_or_many(0.437, 0.476));
  }

  double main_loop() const {
    if (only_steps_remain()) return 0.15 * area_ * rounds_ * steps_;

    const double rows_loaded = tokens_ / plan_.cluster_n + double(plan_.tile_n()) / plan_.cluster_m;
    const double l2_megabytes = 1e-6 * kGemmStepK * steps_ * tiles_ * rows_loaded;
    const double l2 = 0.0547 * l2_megabytes + 0.0831 * (x_megabytes_ + weight_megabytes_);
    const double steps_and_memory = soft_maximum({steps_ * step(), memory()}, few_or_many(3.11, 4.42));
    // A swapped tile of three warpgroups loses time where the weights stream from memory, wave after wave.
    const bool streams = plan_.swapped && plan_.tile.warpgroups() == 3 && !one_wave_;
    const double streaming = streams ? 0.015 * weight_megabytes_ : 0;
    const double loop = soft_maximum({steps_and_memory, l2}, 20) + rereads() + streaming;

    // The largest calls run at the card's power limit. There it pays to fill the last wave, and to load less from L2.
    const double products = 1e-9 * shape_.m * shape_.n * shape_.k;
    const double size = products / (products + 20);
    const double power = size * (0.271 * idle_ * loop + 0.0223 * l2_megabytes);
    return (1 + stalls()) * loop + power;
  }

  // As a share of the main loop.
  double stalls() const {
    // While a norm's CTAs still hold some SMs, two of a GEMM's may land on one of the others.
    const bool crowded = paired_ && one_wave_ && shape_.m > 16 && tiles_ + 2 * shape_.m > sms_;
    const double crowding = crowded ? 0.016 * tiles_ / sms_ : 0;
    const double unswapped = !plan_.swapped && !one_wave_ ? few_or_many(0, 0.0222) : 0;
    const double stages = layout_.most_stages * (paired_ && !one_wave_ ? few_or_many(2, 1) : 1);
    return few_or_many(0.524, 0.304) / stages + crowding + unswapped;
  }

  // One step of all the tiles of an SM. Its CTAs share the tensor cores and the link to L2, but wait for wgmma and for
  // memory side by side.
  double step() const {
    const double multiplying = per_area() * area_ * (1 + 0.00596 * area_);
    const double loading = few_or_many(0.000778, 0.000915) * (tokens_ + plan_.tile_n());
    const double latency = 0.835 / layout_.most_stages;
    return soft_maximum(
        {tiles_per_sm_ * multiplying, tiles_per_sm_ * loading, rounds_ * wgmma_wait(), rounds_ * latency}, 6);
  }

  // A step for each thousand sums. Three warpgroups leave the tensor cores fewer gaps than two.
  double per_area() const {
    if (!has_block_scales(kernel_.format)) return plan_.tile.warpgroups() == 3 ? 0.0132 : few_or_many(0.0146, 0.0137);
    return plan_.swapped ? few_or_many(0.052, 0.0278)
                         : few_or_many(0.0227, 0.0125) + 0.000218 * (kernel_.column_scales() - 1);
  }

  double wgmma_wait() const {
    if (has_block_scales(kernel_.format)) return plan_.swapped ? few_or_many(0.0913, 0.172) : few_or_many(0.104, 0.138);
    return !promotes(kernel_.format) || kernel_.pairs_steps() ? few_or_many(0.067, 0.0507) : few_or_many(0.146, 0.0722);
  }

  // Memory serves each group of SMs at about the same rate, so it stays busy only while they have equal work.
  double memory() const {
    const auto imbalance = [&] {
      if (!one_wave_) return few_or_many(0.387, 0.397) * idle_;
      // Some CTAs start early, on whichever SMs the previous kernel left free.
      if (!paired_) return 2 * tiles_ > sms_ ? few_or_many(0.289, 0.163) * idle_ : 0;
      // Where those are few, one of them gets two CTAs.
      return idle_ < 1. / 6 && !clustered_ ? few_or_many(0.0319, 0.0249) : 0;
    };
    const double first_reads = 0.275 * (x_megabytes_ + weight_megabytes_);
    return first_reads * (1 + imbalance()) + few_or_many(0.039, 0.0256) * weight_megabytes_ * (layout_.clusters_m - 1);
  }

  // An operand costs more with each further cluster that reads it. Without clusters, neighbouring CTAs read the same
  // weights, which costs less.
  double rereads() const {
    const double by_tile = paired_ && one_wave_ ? 0 : few_or_many(0.0139, 0.193) / area_;
    const double by_cluster = plan_.cluster_m == 2 ? 0.0253 : clustered_ ? few_or_many(0.0331, 0.0436) : 0;
    const double of_weights = (by_tile + by_cluster) * std::pow(4096. / shape_.n, 0.275);
    const double of_x = plan_.cluster_m == 2 ? 0.094 : 0.0696;
    return of_weights * weight_megabytes_ * std::log2(std::min(layout_.clusters_m, 8)) +
           of_x * x_megabytes_ * std::log2(layout_.clusters_n);
  }

  double epilogue() const {
    const double second_slab = plan_.tile.rows == 256 ? 0.695 : 0;
    if (!layout_.staged) {
      const double stores = few_or_many(0.0857, 0.3) * tokens_ * plan_.tile_n() / 1e3;
      return few_or_many(0.295, 0.519) + few_or_many(0.103, 0.0169) * area_ + stores +
             few_or_many(0.0405, 0.0672) * plan_.splits + second_slab;
    }
    const bool narrow_boxes = !plan_.swapped && plan_.tile.columns % 32 != 0;
    const double store = layout_.alternates ? 0.0564
                         : narrow_boxes     ? few_or_many(0.0451, 0.11)
                                            : few_or_many(0.0355, 0.0921);
    const double other_split = plan_.splits == 2 ? few_or_many(0.434, 0.449) + few_or_many(0.0774, 0.0865) * area_ : 0;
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
