// A sequence's tiles, and what each costs, counted in steps. docs/attention-schedule.md defines the terms.
#pragma once

#include "ops/attention/cuda/batch.h"

namespace fdops::cuda {

// How a kernel walks the work. A tile has kSize packed rows, and a step has kSize keys, or half as many.
template <int kRowsAndKeys, int kStart, bool kHopper>
struct Tiling {
  static constexpr int kSize = kRowsAndKeys;
  static constexpr int kStartSteps = kStart;   // the time that it takes to start a tile
  static constexpr bool kIsHoppers = kHopper;  // of its prefill, whose steps begin at multiples of their size
  // Whether steps are so quick that a short line is better shared by fewer CTAs, which leave fewer partial sums.
  static constexpr bool kLimitsShares = kHopper;
  // The time of a step on the decode line, in quarters of another's, while memory keeps up. Once it does not, the
  // CTAs that decode fall behind, which loses nothing, since they keep it busy.
  static constexpr int kDecodeStepQuarters = kHopper ? 3 : 4;
  // Whether a decode's partial sums are so large that decodes of like lengths are better queued whole.
  static constexpr bool kQueuesDecodes = false;

  // 1 if the steps are halved. Hopper's prefill does that for wide heads, so that a step takes no longer.
  FDOPS_HOST_DEVICE static int halving(const Job& p) { return kHopper && p.widest_dim() > 128; }
};

// The starts and the quarters are tuned on an H100.
using DecodeTiling = Tiling<64, 4, false>;
using HopperTiling = Tiling<128, 2, true>;
FDOPS_HOST_DEVICE constexpr int portable_tile_rows(int head_dim) { return head_dim <= 128 ? 128 : 64; }
template <int kDim>
using PortableTiling = Tiling<portable_tile_rows(kDim), 1, false>;

// A tile with the keys that it attends.
template <typename Tiling>
struct TileKeys {
  RowTile tile;
  int first_key, end_key;
  int halving;

  FDOPS_HOST_DEVICE int step_keys() const { return Tiling::kSize >> halving; }
  FDOPS_HOST_DEVICE int origin() const { return Tiling::kIsHoppers ? first_key & -step_keys() : first_key; }
  FDOPS_HOST_DEVICE int steps() const {
    return ceil_div<unsigned>(unsigned(end_key - origin()) << halving, Tiling::kSize);
  }
  // The first key of a step, or the end of the keys.
  FDOPS_HOST_DEVICE int key(int step) const { return clamped(origin() + step * step_keys(), first_key, end_key); }
};

// A sequence that decodes has one tile for each KV head.
template <typename Tiling>
FDOPS_HOST_DEVICE TileKeys<Tiling> decode_tile(const Job& p, const Sequence& s, int kv_head) {
  return {{s, kv_head, 0, s.packed_rows(p)}, larger(s.first_key(p), s.shared_keys(p)), s.length, Tiling::halving(p)};
}

template <typename Tiling>
FDOPS_HOST_DEVICE int decode_tile_cost(const Job& p, const Sequence& s) {
  return Tiling::kStartSteps + decode_tile<Tiling>(p, s, 0).steps();
}

// A sequence's stretch of the decode line, on which a run of adjacent KV heads counts once.
template <typename Tiling>
FDOPS_HOST_DEVICE int64_t decode_work(const Job& p, const Sequence& s) {
  return s.decodes(p) ? int64_t{p.head_groups.value} * decode_tile_cost<Tiling>(p, s) : 0;
}

FDOPS_HOST_DEVICE bool outgrows_l2_cache(const Job& p, const Sequence& s) {
  return s.length - s.first_key(p) > p.l2_keys;
}

// The tiles of a short chunk on a long prefix are of about one length. So they can count as equally long, and come KV
// head by KV head, which puts those that read the same keys side by side. With few heads they are close anyway.
//
// The warp that schedules asks this of every tile, and each branch would delay short tiles. Hence `&`.
template <typename Tiling>
FDOPS_HOST_DEVICE bool comes_by_head(const Job& p, const Sequence& s) {
  constexpr int kManyHeads = 4, kKeysPerRow = 8;
  const bool is_short = unsigned(s.rows) <= unsigned(s.length) / kKeysPerRow;
  return Tiling::kIsHoppers & (p.kv_heads >= kManyHeads) & is_short & outgrows_l2_cache(p, s);
}

// Any other sequence's tiles come longest first: from the last rows backwards, and for the same rows through the KV
// heads. Neighbours thus read much the same keys at the same time, and find them in the L2 cache.
template <typename Tiling>
FDOPS_HOST_DEVICE TileKeys<Tiling> prefill_tile(const Job& p, const Sequence& s, int index) {
  int kv_head = index % p.per_token, later_tiles = index / p.per_token;
  if (__builtin_expect(comes_by_head<Tiling>(p, s), false)) {
    const unsigned per_head = ceil_div<unsigned>(s.packed_rows(p), Tiling::kSize);
    kv_head = index / per_head;
    later_tiles = index % per_head;
  }
  const int first = ((s.packed_rows(p) - 1) & -Tiling::kSize) - later_tiles * Tiling::kSize;
  const RowTile tile{s, kv_head, first, smaller(Tiling::kSize, s.packed_rows(p) - first)};
  return {tile, s.first_key(p, tile.row(p, 0)), s.end_key(p, tile.row(p, tile.count - 1)), Tiling::halving(p)};
}

// Under a causal mask those tiles' keys form a staircase, which falls by kSize keys after every `group` tiles of a KV
// head. A window cuts off its top. The last rows and a window's tiles may take a step or two less than the staircase
// says.
template <typename Tiling>
class Staircase {
  static constexpr int kSize = Tiling::kSize;

 public:
  FDOPS_HOST_DEVICE Staircase(const Job& p, const Sequence& s)
      : per_head_(ceil_div<unsigned>(s.packed_rows(p), kSize)), halving_(Tiling::halving(p)) {
    const unsigned cached = s.length - s.rows;
    const int group = p.group.value;
    const int last = per_head_ - 1 + static_cast<int>((uint64_t{cached % kSize} * group + kSize - 1) / kSize);
    top_ = cached / kSize + last / p.group + 1;
    phase_ = group - 1 - last % p.group;

    const int tile_tokens = (kSize - 2 + group) / p.group + 1;
    const int window_stairs = static_cast<unsigned>(p.window + tile_tokens + kSize - 3) / kSize + 1;
    if (!p.causal) {
      top_ = ceil_div<unsigned>(s.length, kSize);
      phase_ = -per_head_;
    } else if (top_ > window_stairs) {
      phase_ = larger<int64_t>(phase_ - int64_t{top_ - window_stairs} * group, -per_head_);
      top_ = window_stairs;
    }
    if (comes_by_head<Tiling>(p, s)) phase_ = -per_head_;
  }

  FDOPS_HOST_DEVICE int tiles(const Job& p) const { return per_head_ * p.kv_heads; }
  FDOPS_HOST_DEVICE int longest() const { return Tiling::kStartSteps + (top_ << halving_); }
  FDOPS_HOST_DEVICE int cost(const Job& p, int tile) const {
    return longest() - (larger(tile / p.per_token + phase_, 0) / p.group << halving_);
  }

  // Of tiles [0, end).
  FDOPS_HOST_DEVICE int64_t cost_before(const Job& p, int end) const {
    const int of_each_head = end / p.per_token;
    const int descended = larger(of_each_head + phase_, 0);
    const int falls = descended / p.group;
    const int64_t saved = int64_t{falls} * (2u * descended - (falls + 1u) * p.group.value) / 2 << halving_;
    return (int64_t{of_each_head} * longest() - saved) * p.kv_heads +
           int64_t{end % p.per_token} * (longest() - (falls << halving_));
  }

  FDOPS_HOST_DEVICE int tiles_costing_over(const Job& p, int limit) const {
    if (longest() <= limit) return 0;
    const int falls = (longest() - limit + halving_) >> halving_;
    return smaller<int64_t>(int64_t{falls} * p.group.value - phase_, per_head_) * p.kv_heads;
  }

 private:
  int per_head_, halving_;
  int top_;    // the stairs of the first tile, each of kSize keys
  int phase_;  // a KV head's tile k has max(k + phase_, 0) / group stairs less
};

// With batch_invariant a tile is cut into equal splits, whose number depends on its sequence alone. Each has slots of
// its own, so a sequence with many rows gets few.
struct Splits {
  static constexpr int kFewestKeys = 512;
  static constexpr int kSequenceSlots = 2048;

  static int most(int kv_heads) { return clamped(256 / kv_heads, 1, 32); }

  FDOPS_HOST_DEVICE static int count(const Job& p, const Sequence& s) {
    if (!p.batch_invariant) return 1;
    const int first_row_keys = s.end_key(p, 0) - s.first_key(p);
    const int wanted = smaller(first_row_keys / kFewestKeys, p.max_splits);
    return larger(smaller(wanted, kSequenceSlots / (s.rows * p.heads)), 1);
  }

  // Of the tile's first row.
  FDOPS_HOST_DEVICE static int slot(const Job& p, const RowTile& tile, int split) {
    const Sequence& s = tile.sequence;
    const int own = p.split_slots_by_token ? s.first_row * p.heads * p.max_splits : s.index * kSequenceSlots;
    return p.first_row_slot + own + (split * p.kv_heads + tile.kv_head) * s.packed_rows(p) + tile.first;
  }
};

}  // namespace fdops::cuda
