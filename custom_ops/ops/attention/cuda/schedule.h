// How the CUDA attention kernels divide a batch between their CTAs. docs/attention-schedule.md has a picture.
//
//   tile   some packed rows of one sequence and KV head
//   piece  a tile and some of its keys: what a CTA attends in one go
//   line   tiles laid end to end, each as long as its cost. It is cut into equal shares, one for each CTA.
//   cut    a tile that runs on into the next share. Its pieces are merged afterwards.
//   queue  whole tiles, long before short, which CTAs take once they have served their shares
//
// Sequences with one tile for each KV head are bound by memory, and lie on the decode line. The others' tiles are
// queued, but for those that would leave the card waiting, which lie on the prefill line. Each line gets CTAs of its
// own, so that memory and the tensor cores are busy at the same time.
//
// All of this follows from the lengths alone, and is worked out on the device. The code here runs on the host too, for
// the tests. Only the searches are the caller's: warp_scan.cuh has those of the device.
#pragma once

#include "ops/attention/cuda/work_lists.h"

namespace fdops::cuda {

struct alignas(16) Piece {
  RowTile tile;  // with no rows, this ends the work
  int first_key, end_key;
  int slot;  // of its first row's result
};

// What the CTA that continues a tile knows of it. There is nothing to merge if the tile has no rows.
struct alignas(16) Cut {
  RowTile tile;
  int pieces;
  int piece;  // that CTA's own
  int first_slot, second_slot, slot_stride;

  FDOPS_HOST_DEVICE int slot(int of_piece) const {
    return of_piece == 0 ? first_slot : second_slot + (of_piece - 1) * slot_stride;
  }
};

// The sequence that holds some position on a line, and where its stretch begins.
struct Found {
  Sequence sequence;
  int64_t begin;
};

// A tile at some position on a line, and how far it is from there to the tile's end.
template <typename Tiling>
struct TileAt {
  TileKeys<Tiling> keys;
  int steps_left;
};

// What lies on the decode line, for the CTAs that serve the given one of each run of adjacent KV heads.
template <typename KernelTiling>
struct DecodeWork {
  using Tiling = KernelTiling;
  static constexpr bool kSharesKeys = false;
  int head;

  FDOPS_HOST_DEVICE static const Line& line(const Job& p) { return p.decode_line; }
  FDOPS_HOST_DEVICE TileAt<Tiling> at(const Job& p, const Sequence& s, uint64_t offset) const {
    const unsigned cost = decode_tile_cost<Tiling>(p, s);
    const int tile = offset < cost ? 0 : offset / cost;  // mostly spares the division
    const int kv_head = tile * p.decode_line.adjacent_heads + head;
    return {decode_tile<Tiling>(p, s, kv_head), static_cast<int>(uint64_t{cost} * (tile + 1) - offset)};
  }
};

// What lies on the prefill line: the first few tiles of some sequences.
template <typename KernelTiling>
struct PrefillWork {
  using Tiling = KernelTiling;
  static constexpr bool kSharesKeys = true;
  static constexpr int head = 0;

  FDOPS_HOST_DEVICE static const Line& line(const Job& p) { return p.prefill_line; }
  FDOPS_HOST_DEVICE TileAt<Tiling> at(const Job& p, const Sequence& s, int64_t offset) const {
    // Later tiles cost no more, so this never overshoots.
    const Staircase<Tiling> stairs(p, s);
    for (int tile = 0;;) {
      const unsigned beyond = smaller<int64_t>(offset - stairs.cost_before(p, tile), INT32_MAX);
      const unsigned cost = stairs.cost(p, tile);
      if (beyond < cost) return {prefill_tile<Tiling>(p, s, tile), static_cast<int>(cost - beyond)};
      tile += beyond / cost;
    }
  }
};

// Steps [first, end) of a tile. There are none once a share is used up.
template <typename Tiling>
struct Steps {
  TileKeys<Tiling> keys;
  int first, end;
  int split;  // with batch_invariant

  FDOPS_HOST_DEVICE bool empty() const { return first >= end; }
};

// The steps of one of a tile's equal splits.
template <typename Tiling>
FDOPS_HOST_DEVICE Steps<Tiling> split_steps(const TileKeys<Tiling>& keys, unsigned split, unsigned splits) {
  const unsigned steps = keys.steps();
  return {keys, static_cast<int>(split * steps / splits), static_cast<int>((split + 1) * steps / splits),
          static_cast<int>(split)};
}

template <typename Tiling>
FDOPS_HOST_DEVICE Piece whole_or_split(const Job& p, const Steps<Tiling>& steps) {
  const TileKeys<Tiling>& keys = steps.keys;
  const bool whole = !p.batch_invariant || steps.end - steps.first == keys.steps();
  const int slot = whole ? keys.tile.result_slot(p) : Splits::slot(p, keys.tile, steps.split);
  return {keys.tile, keys.key(steps.first), keys.key(steps.end), slot};
}

// What there is to share out of a line. Every CTA starts a tile, so the start of the line's first is left out.
template <typename Tiling>
FDOPS_HOST_DEVICE int64_t shared_steps(int64_t total) {
  return larger<int64_t>(total - Tiling::kStartSteps, 0);
}

// One CTA's share of a line. A tile's stretch of the line ends with its steps, and begins with the cost of starting it.
template <typename Work>
class Share {
  using Tiling = typename Work::Tiling;

 public:
  Share() = default;
  FDOPS_HOST_DEVICE Share(int64_t total, int64_t size, int index)
      : index_(index),
        size_(smaller<int64_t>(size, kMaxContext)),
        position_(Tiling::kStartSteps + index * size),
        end_(smaller(position_ + size, total)) {}

  FDOPS_HOST_DEVICE bool used_up() const { return position_ >= end_; }

  // find(position) gives a Found. Positions never decrease.
  template <typename Find>
  FDOPS_HOST_DEVICE Steps<Tiling> next(const Job& p, const Work& work, Find find) {
    while (!used_up()) {
      const Found found = find(position_);
      if (!found.sequence.valid) break;  // only a guess, on metadata that was still being written, ends so
      const auto [keys, steps_left] = work.at(p, found.sequence, position_ - found.begin);
      const int first = keys.steps() - steps_left;  // negative while the tile is being started
      Steps<Tiling> steps{keys, larger(first, 0),
                          first + static_cast<int>(smaller<int64_t>(steps_left, end_ - position_))};
      if (p.batch_invariant && !steps.empty()) {
        // A split is served whole, by the share in which it begins.
        const unsigned splits = Splits::count(p, found.sequence);
        const Steps<Tiling> split = split_steps(keys, ceil_div<unsigned>(steps.first * splits, keys.steps()), splits);
        steps = split.first < steps.end ? split : Steps<Tiling>{keys, steps.end, steps.end};
      }
      position_ += steps.end - first;
      // The rest of the share may lie within the next tile's start. Searching for that tile would only delay the end.
      if (steps.end == keys.steps() && end_ - position_ <= Tiling::kStartSteps) position_ = end_;
      if (!steps.empty()) return steps;
    }
    return {};
  }

  FDOPS_HOST_DEVICE Piece piece(const Job& p, const Work& work, const Steps<Tiling>& steps) const {
    const TileKeys<Tiling>& keys = steps.keys;
    if (p.batch_invariant || steps.end - steps.first == keys.steps()) return whole_or_split(p, steps);
    int first = steps.first;
    if (Work::kSharesKeys && first > 0) {
      // Prefill walks keys backwards. So the pieces that open a share are counted from the tile's end, and those of
      // different tiles read the same keys at the same time.
      const int first_piece_steps = (first - 1u) % size_ + 1;
      first = first_piece_steps + keys.steps() - steps.end;
    }
    const int slot = Work::line(p).slot(index_, work.head, steps.first == 0);
    return {keys.tile, keys.key(first), keys.key(first + steps.end - steps.first), slot};
  }

  // Only a share's first steps can continue a tile.
  FDOPS_HOST_DEVICE static bool continues(const Job& p, const Steps<Tiling>& steps) {
    return !p.batch_invariant && steps.first > 0;
  }

  FDOPS_HOST_DEVICE Cut cut(const Job& p, const Work& work, const Steps<Tiling>& steps) const {
    const Line& line = Work::line(p);
    const int earlier = ceil_div<unsigned>(steps.first, size_);
    const int pieces = earlier + ceil_div<unsigned>(steps.keys.steps() - steps.first, size_);
    const int first_slot = line.slot(index_ - earlier, work.head, true);
    return {steps.keys.tile, pieces, earlier, first_slot, first_slot + line.rows, 2 * line.rows};
  }

 private:
  int index_;
  unsigned size_;  // of a full share, or more than any tile has
  int64_t position_, end_;
};

// All the work of one CTA of a prefill kernel, piece by piece. With kDecodes that takes in the decode line.
//
// lists.find(p, list, position) gives the last entry that begins at or before the position. lists.take_ticket(p) counts
// the calls to it from all CTAs. lists.note_cut(p, list, cut) hears of a cut that the CTA continues.
template <typename Tiling, bool kDecodes>
class PrefillSchedule {
  // Tuned on an H100.
  static constexpr float kSumsPerStep = 640 << 10;  // how many partial sums the card stores and merges in a step's time

 public:
  FDOPS_HOST_DEVICE void start(const Job& p, int cta) {
    cta_ = cta;
    taken_ = 0;
    int64_t queued = 0;
    for (int list = kFirstClass; list < kLists; ++list) queued += p.list_heads[list].total;
    queued_ = smaller<int64_t>(queued, p.tokens * p.heads);  // only overlapping offsets can ask for more

    const int64_t decode_total = kDecodes ? p.list_heads[kDecodeList].total : 0;
    const int64_t prefill_total = p.list_heads[kPrefillList].total;
    const Sizes sizes = share_sizes(p, shared_steps<Tiling>(decode_total), shared_steps<Tiling>(prefill_total));
    prefill_ = {prefill_total, sizes.prefill, cta};
    if constexpr (kDecodes) decode_ = {decode_total, sizes.decode, int(from_last(p) / p.decode_line.adjacent_heads)};
  }

  template <typename Lists>
  FDOPS_HOST_DEVICE Piece next(const Job& p, Lists& lists) {
    for (;;) {
      // Half of the CTAs decode before their first ticket and half after it, which spreads the load on memory.
      if (kDecodes && (cta_ % 2 == 0 || taken_ > 0)) {
        const DecodeWork<Tiling> work{int(from_last(p) & (p.decode_line.adjacent_heads - 1))};
        if (const Piece piece = next_on_line(p, lists, decode_, work, kDecodeList); piece.tile.count > 0) return piece;
      }
      if (const Piece piece = next_on_line(p, lists, prefill_, {}, kPrefillList); piece.tile.count > 0) return piece;
      if (taken_ > 0 && queued_ == 0) return {};

      // The first two tickets need no asking, and pair long tiles with short ones.
      const int ctas = p.prefill_line.shares;
      int ticket = taken_ == 0 ? cta_ : 2 * ctas - 1 - cta_;
      if (++taken_ > 2) ticket = 2 * ctas + (queued_ > 2 * ctas ? lists.take_ticket(p) : 0);
      if (ticket < queued_) return from_queue(p, lists, ticket);
      queued_ = 0;
    }
  }

  // Whether there will be no more calls to note_cut.
  FDOPS_HOST_DEVICE bool has_noted_cuts() const { return prefill_.used_up() && (!kDecodes || decode_.used_up()); }

 private:
  struct Sizes {
    int64_t decode, prefill;
  };

  FDOPS_HOST_DEVICE unsigned from_last(const Job& p) const { return p.prefill_line.shares - 1 - cta_; }

  // Each share leaves partial sums, and the card takes time to store and merge them all. On a short line that outweighs
  // the steps that more shares would save. This size makes the two together least.
  FDOPS_HOST_DEVICE static int64_t least_share(const Job& p, int64_t steps, int rows) {
    if (!Tiling::kLimitsShares) return 0;
    return static_cast<int>(sqrtf(static_cast<float>(steps) * (rows * p.value_dim) * (1 / kSumsPerStep)) + 0.5f);
  }

  // The two lines are shared out from opposite ends, so larger shares keep decode off the CTAs that prefill.
  FDOPS_HOST_DEVICE Sizes share_sizes(const Job& p, int64_t decode_steps, int64_t prefill_steps) const {
    const int ctas = p.prefill_line.shares;
    const unsigned heads = p.decode_line.adjacent_heads;
    Sizes sizes{p.decode_line.share_size(decode_steps),
                larger(p.prefill_line.share_size(prefill_steps), least_share(p, prefill_steps, Tiling::kSize))};
    if (decode_steps == 0) return sizes;

    const int64_t decode_time = decode_steps * heads * Tiling::kDecodeStepQuarters >> 2;
    if (prefill_steps > 0) {
      // The CTAs that prefill must start together, or each would read from memory the keys that their tiles share.
      sizes.prefill = larger<int64_t>(sizes.prefill, ceil_div<uint64_t>(decode_time + prefill_steps, ctas - heads));
      const unsigned free_ctas = ctas - ceil_div<uint64_t>(prefill_steps, sizes.prefill);
      sizes.decode = ceil_div<uint64_t>(decode_steps, free_ctas / heads);
    } else if (queued_ == 0) {
      sizes.decode = larger(sizes.decode, least_share(p, decode_steps * heads, p.usual_decode_rows));
    } else if (const int free_ctas = ctas - queued_; free_ctas >= int(heads)) {
      // Either the CTAs with a ticket have a tile more than the others, or those others take their shares too.
      const int64_t longest = p.list_heads[kFirstClass].longest;
      if (decode_time * queued_ <= longest * ctas * free_ctas)
        sizes.decode = ceil_div<int64_t>(decode_steps, free_ctas / heads);
    }
    return sizes;
  }

  template <typename Lists, typename Work>
  FDOPS_HOST_DEVICE Piece next_on_line(const Job& p, Lists& lists, Share<Work>& share, Work work, int list) const {
    const Steps<Tiling> steps = share.next(p, work, [&](int64_t position) {
      const ListEntry entry = lists.find(p, list, position);
      return Found{entry.sequence(), entry.begin};
    });
    if (steps.empty()) return {};
    if (share.continues(p, steps)) lists.note_cut(p, list, share.cut(p, work, steps));
    return share.piece(p, work, steps);
  }

  template <typename Lists>
  FDOPS_HOST_DEVICE static Piece from_queue(const Job& p, Lists& lists, int ticket) {
    int list = kFirstClass;
    while (ticket >= p.list_heads[list].total) ticket -= p.list_heads[list++].total;
    const ListEntry entry = lists.find(p, list, ticket);
    const Sequence s = entry.sequence();
    const unsigned item = ticket - entry.begin;
    if (!p.batch_invariant) {
      const TileKeys<Tiling> keys = prefill_tile<Tiling>(p, s, entry.tile(p, item));
      return {keys.tile, keys.first_key, keys.end_key, keys.tile.result_slot(p)};
    }
    const unsigned splits = Splits::count(p, s);
    const TileKeys<Tiling> keys = prefill_tile<Tiling>(p, s, entry.tile(p, item / splits));
    return whole_or_split(p, split_steps(keys, item % splits, splits));
  }

  Share<DecodeWork<Tiling>> decode_;
  Share<PrefillWork<Tiling>> prefill_;
  int cta_;
  int taken_;   // tickets
  int queued_;  // pieces, or 0 once none is left for this CTA
};

// What the planner hands to each CTA of a Hopper kernel: its first piece, and its schedule from there on.
template <typename Tiling>
struct Handover {
  Piece piece;
  PrefillSchedule<Tiling, true> schedule;
  int cut_list;  // the line on which that piece continues a cut, or -1
  Cut cut;
  char padding[16];

  // A warp of the planner writes those of even CTAs, or those of odd ones. Lying an odd number of 16 bytes apart spares
  // them bank conflicts that would take 1 us.
  FDOPS_HOST_DEVICE static Handover& of(const Job& p, int cta) {
    static_assert(sizeof(Handover) % 32 == 16);
    return static_cast<Handover*>(p.handovers)[(cta % 2 * p.prefill_line.shares + cta) / 2];
  }
};

constexpr int kHandoverBytes = sizeof(Handover<HopperTiling>);  // whatever the tiling

}  // namespace fdops::cuda
