// Which work goes where: on the decode line, on the prefill line, or into a class of the queue (see schedule.h).
//
// Each of these is a list of the sequences that have work in it, with the running sum of that work. The append kernel
// writes the lists into scratch, and the prefill kernel searches them.
#pragma once

#include "ops/attention/cuda/costs.h"

namespace fdops::cuda {

constexpr int kDecodeList = 0;
constexpr int kPrefillList = 1;
constexpr int kFirstClass = 2;  // of the queue; each class's tiles are half as long as the last one's
constexpr int kLists = kFirstClass + 3;

struct alignas(16) ListHead {
  int64_t total;  // steps on a line, and pieces in the queue
  int entries;
  int longest;  // the cost of the longest tile that prefills, in the lists of such tiles
};

// What one sequence has in one list.
struct ListedWork {
  int64_t work;
  int first_tile;
  int run;  // if not 0, the queue takes the tiles KV head by KV head, this many of each
};

struct ListEntry {
  int first_row, rows, length, index, table_row;  // the sequence's
  int first_tile, run;
  int64_t begin;  // the work of the entries before

  FDOPS_HOST_DEVICE static ListEntry of(const Sequence& s, const ListedWork& own, int64_t begin) {
    return {s.first_row, s.rows, s.length, s.index, s.table_row, own.first_tile, own.run, begin};
  }
  FDOPS_HOST_DEVICE Sequence sequence() const { return {first_row, rows, length, index, table_row, true}; }
  FDOPS_HOST_DEVICE int tile(const Job& p, unsigned item) const {
    return first_tile + (run == 0 ? item : item % run * p.kv_heads + item / run);
  }
};

FDOPS_HOST_DEVICE ListEntry* entries_of(const Job& p, int list) { return p.list_entries + list * p.batch; }

// Of all the work of a prefill kernel.
struct PrefillTotals {
  static constexpr int kManyTiles = 1 << 20;  // where their count stops

  int64_t cost = 0;    // of the sequences that prefill
  int tiles = 0;       // theirs
  int longest = 0;     // the cost of one of those
  int64_t decode = 0;  // of the sequences that decode
  int decodes = 0;     // with kQueuesDecodes: the tiles on it
  int longest_decode = 0;

  template <typename Tiling>
  FDOPS_HOST_DEVICE void add(const Job& p, const Sequence& s) {
    if (!p.runs_decode) decode += decode_work<Tiling>(p, s) * p.decode_line.adjacent_heads;
    if (Tiling::kQueuesDecodes && s.decodes(p)) {
      decodes += p.kv_heads;
      longest_decode = larger(longest_decode, decode_tile_cost<Tiling>(p, s));
    }
    if (!s.prefills(p)) return;
    const Staircase<Tiling> stairs(p, s);
    cost += stairs.cost_before(p, stairs.tiles(p));
    tiles = smaller<int64_t>(int64_t{tiles} + stairs.tiles(p), kManyTiles);
    longest = larger(longest, stairs.longest());
  }
};

// Tuned on an H100.
constexpr int64_t kCutSteps = 7;    // what it costs a call to store partial results and merge them
constexpr int64_t kMergeSteps = 3;  // the part of that which a call with decodes pays anyway
constexpr int kSortedWaves = 2;     // of the longest tile's cost: how much of the queue's end is sorted into classes

// The partial results of wide heads are so large that their number counts too.
template <typename Tiling>
FDOPS_HOST_DEVICE int64_t cut_steps(const Job& p, int cut_tiles) {
  return Tiling::halving(p) ? kCutSteps + 2 + cut_tiles / 20 : kCutSteps;
}

// How many of a sequence's tiles go on the prefill line. Steps are scaled by the number of CTAs.
template <typename Tiling>
FDOPS_HOST_DEVICE int tiles_on_line(const Job& p, const Staircase<Tiling>& stairs, const PrefillTotals& all) {
  if (p.batch_invariant) return 0;
  const int ctas = p.prefill_line.shares;
  const int tiles = stairs.tiles(p);
  const int spare_tiles = tiles % p.per_wave;
  const int64_t cutting = (cut_steps<Tiling>(p, spare_tiles) - (all.decode > 0 ? kMergeSteps : 0)) * ctas;

  // The tiles stay whole if their waves take no longer than that, and the CTAs without a tile can do any decoding.
  const int64_t if_cut = all.cost + all.decode + cutting;
  const int waves = (all.tiles + ctas - 1) / p.per_wave;
  if (int64_t{all.longest} * (waves * ctas) <= if_cut && all.decode * ctas <= if_cut * larger(ctas - all.tiles, 0)) {
    return 0;
  }

  // A tile that outlasts a fair share has to be cut. Then so are all that could not follow a share in good time.
  const bool is_long = 2 * int64_t{stairs.longest()} * ctas > all.cost;
  if (is_long && int64_t{all.longest} * ctas > all.cost + cutting) return tiles;

  // Else the tiles that make up no whole wave are, if the CTAs without one would be idle for long.
  const bool matters = is_long || 2 * stairs.cost_before(p, tiles) > all.cost;
  return matters && int64_t{stairs.cost(p, tiles - 1)} * (ctas - spare_tiles) > cutting ? spare_tiles : 0;
}

// Tiles [first, end) of a sequence, as an entry of the queue. Where its keys outgrow the L2 cache, the tiles come KV
// head by KV head. That gives up their order by length, so other tiles must follow.
template <typename Tiling>
FDOPS_HOST_DEVICE ListedWork queued_work(const Job& p, const Sequence& s, int first, int end, bool others_follow) {
  const bool needs_reordering = outgrows_l2_cache(p, s) && !comes_by_head<Tiling>(p, s);
  const bool by_head = needs_reordering && others_follow && first % p.per_token == 0;
  return {int64_t{end - first} * Splits::count(p, s), first, by_head ? (end - first) / p.per_token : 0};
}

// What a sequence that prefills has in a list other than the decode line's.
template <typename Tiling>
FDOPS_HOST_DEVICE ListedWork prefill_work(const Job& p, const Sequence& s, const Staircase<Tiling>& stairs,
                                          const PrefillTotals& all, int list) {
  const int on_line = tiles_on_line(p, stairs, all);
  if (list == kPrefillList) return {stairs.cost_before(p, on_line), 0, 0};

  // Sorting matters only for the queue's end. Before that, short tiles among the long ones keep both memory and the
  // tensor cores busy. The work that follows a sequence is estimated from the rows that do.
  const int live_rows = p.query_offsets[p.batch];
  const float later_rows = live_rows - s.first_row - s.rows;
  if (later_rows * all.cost > static_cast<float>(live_rows) * all.longest * (kSortedWaves * p.prefill_line.shares)) {
    return list == kFirstClass ? queued_work<Tiling>(p, s, on_line, stairs.tiles(p), true) : ListedWork{};
  }
  const int longest = all.longest >> (list - kFirstClass);
  const int first = larger(stairs.tiles_costing_over(p, longest), on_line);
  const int end = larger(stairs.tiles_costing_over(p, list == kLists - 1 ? 0 : longest / 2), on_line);
  return queued_work<Tiling>(p, s, first, end, end < stairs.tiles(p));
}

// Whether a batch of decodes alone would end about as soon in whole waves as in equal shares. Memory bounds it, so
// the CTAs that have work make up for a few that have none. Tuned on an H100.
FDOPS_HOST_DEVICE bool decodes_fill_waves(const Job& p, const PrefillTotals& all) {
  constexpr int kDecodeCutSteps = 2;
  const int ctas = p.prefill_line.shares;
  const int waves = (all.decodes + ctas - 1) / p.per_wave;
  return all.cost == 0 &&
         int64_t{all.longest_decode} * waves * ctas <= all.decode + all.decode / 32 + kDecodeCutSteps * ctas;
}

// What a sequence has in any list. The decode line's needs the totals only with kQueuesDecodes.
template <typename Tiling>
FDOPS_HOST_DEVICE ListedWork listed_work(const Job& p, const Sequence& s, const PrefillTotals& all, int list) {
  if (Tiling::kQueuesDecodes && decodes_fill_waves(p, all)) {
    return {list == kFirstClass && s.decodes(p) ? p.kv_heads : 0};
  }
  if (list == kDecodeList) return {p.runs_decode ? 0 : decode_work<Tiling>(p, s)};
  return s.prefills(p) ? prefill_work(p, s, Staircase<Tiling>(p, s), all, list) : ListedWork{};
}

}  // namespace fdops::cuda
