// Walks the CUDA kernels' schedule on the host, for random batches. test_schedule.py builds and runs it.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ops/latent_attention/cuda/plan.h"

using namespace fdops;
using namespace fdops::cuda;

namespace {

std::mt19937 engine;

int draw(int low, int high) { return std::uniform_int_distribution(low, high)(engine); }

int draw_size(int low, int high) {
  return std::lround(std::exp(std::uniform_real_distribution(std::log(low), std::log(high))(engine)));
}

void require(bool holds, const char* what) {
  if (!holds) std::fprintf(stderr, "%s\n", what), std::exit(1);
}

// What warp_lists.cuh does on the device.
struct HostLists {
  std::vector<Cut>& cuts;

  void note_cut(const Job&, int, const Cut& cut) { cuts.push_back(cut); }
  static int take_ticket(const Job& p) { return (*p.tickets)++; }

  static ListEntry find(const Job& p, int list, int64_t position) {
    const ListEntry* first = entries_of(p, list);
    const auto begins_later = [](int64_t at, const ListEntry& entry) { return at < entry.begin; };
    return std::upper_bound(first, first + p.list_heads[list].entries, position, begins_later)[-1];
  }

  template <typename Work>
  static void write(const Job& p, int list, Work work) {
    ListHead& head = p.list_heads[list] = {};
    for (int b = 0; b < p.batch; ++b) {
      const Sequence s = read_sequence(p, b);
      const ListedWork own = work(s);
      if (own.work > 0) entries_of(p, list)[head.entries++] = ListEntry::of(s, own, head.total);
      head.total += own.work;
    }
  }

  template <typename Tiling>
  static void write_all(const Job& p) {
    PrefillTotals all;
    for (int b = 0; b < p.batch; ++b) all.add<Tiling>(p, read_sequence(p, b));
    for (int list = 0; list < kLists; ++list) {
      write(p, list, [&](const Sequence& s) { return listed_work<Tiling>(p, s, all, list); });
      p.list_heads[list].longest = all.longest;
    }
  }
};

struct Batch {
  std::vector<int32_t> offsets{0}, lengths;
  AttentionProblem p{};

  Batch(int kv_heads, int group) {
    p.kv_heads = kv_heads;
    p.heads = kv_heads * group;
    p.head_dim = p.value_dim = 128;
    p.dtype = p.cache_dtype = FDOPS_BFLOAT16;
    p.block_size = 64;
    p.max_blocks = kMaxContext / 64;
    p.causal = true;
    p.window = kMaxContext;
    p.max_query_len = kMaxQueryRows;
  }

  void add(int rows, int cached) {
    offsets.push_back(offsets.back() + rows);
    lengths.push_back(rows + cached);
  }

  // Hopper's prefill shares out the decodes of such a cache to several CTAs at a time.
  void use_small_blocks() {
    p.head_dim = p.value_dim = 96;
    p.block_size = 16;
    p.max_blocks = kMaxContext / 16;
  }

  Job job() {
    p.batch = p.table_rows = lengths.size();
    p.tokens = offsets.back();
    p.query_offsets = offsets.data();
    p.kv_lens = lengths.data();
    return Job(p);
  }
};

// Any shape and options, with idle slots and bad lengths among the sequences.
Batch any_batch() {
  Batch batch(draw(1, 18), draw_size(1, 140));
  const int most_rows = draw_size(1, 3000);
  batch.add(draw(1, most_rows), draw_size(1, 1 << 20) - 1);
  for (int more = draw_size(1, 20000 / most_rows) % 100; more > 1; --more) {
    batch.add(draw(0, 5) ? draw_size(1, most_rows) : 0, draw(0, 30) ? draw_size(1, 1 << draw(1, 17)) - 1 : -1);
  }
  batch.p.causal = draw(0, 5);
  if (batch.p.causal && draw(0, 2) == 0) batch.p.window = draw_size(1, 9000);
  batch.p.batch_invariant = draw(0, 3) == 0;
  return batch;
}

// What the kernels of one call do.
struct Run {
  Job p;
  int64_t slots;
  std::vector<Piece> pieces;
  std::vector<Cut> cuts;
  std::vector<double> costs;                   // of each CTA of the kernel that ran last
  std::map<int, std::set<bool>> kinds_served;  // by CTA: whether its pieces decode

  ListHead heads[kLists];
  std::vector<ListEntry> entries;
  int32_t tickets = 0;

  Run(const Job& job, bool on_hopper, int sms, bool is_latent = false) : p(job), entries(kLists * job.batch) {
    p.list_heads = heads;
    p.list_entries = entries.data();
    p.tickets = &tickets;
    if (is_latent) {
      slots = mla::lay_out_absorbed(p, on_hopper, sms);
      p.on_hopper ? prefill<mla::HopperAbsorbedTiling, true>() : prefill<mla::AbsorbedTiling, true>();
      return;
    }
    choose_kernels(p, on_hopper);
    slots = lay_out(p, p.runs_decode ? 2 * sms : 0, p.runs_prefill ? sms : 0);
    thin_out_short_decode(p, sms);
    if (p.runs_prefill && on_hopper) prefill<HopperTiling, true>();
    if (!p.paged && !on_hopper) {
      p.head_dim <= 128 ? prefill<PortableTiling<128>, true>() : prefill<PortableTiling<256>, true>();
    } else if (p.runs_prefill && !on_hopper) {
      p.head_dim <= 128 ? prefill<PortableTiling<128>, false>() : prefill<PortableTiling<256>, false>();
    }
    if (p.runs_decode) decode();
  }

  template <typename Tiling>
  void serve(const Piece& piece, int cta) {
    require(piece.first_key < piece.end_key, "a piece has no keys");
    require(piece.tile.count <= Tiling::kSize, "a tile has too many rows");
    pieces.push_back(piece);
    const int steps = TileKeys<Tiling>{piece.tile, piece.first_key, piece.end_key, Tiling::halving(p)}.steps();
    const bool decodes = piece.tile.sequence.decodes(p);
    kinds_served[cta].insert(decodes);
    costs[cta] += (Tiling::kStartSteps + steps) * (decodes ? Tiling::kDecodeStepQuarters / 4.0 : 1);
  }

  // The CTA that has done the least goes next.
  template <typename Tiling, bool kDecodes>
  void prefill() {
    const int ctas = p.prefill_line.shares;
    HostLists lists{cuts};
    HostLists::write_all<Tiling>(p);
    std::vector<PrefillSchedule<Tiling, kDecodes>> schedules(ctas);
    std::set<std::pair<double, int>> waiting;
    for (int cta = 0; cta < ctas; ++cta) {
      schedules[cta].start(p, cta);
      waiting.insert({0, cta});
    }
    costs.assign(ctas, 0);
    while (!waiting.empty()) {
      const int cta = waiting.extract(waiting.begin()).value().second;
      const Piece piece = schedules[cta].next(p, lists);
      require(piece.tile.count > 0 || schedules[cta].has_noted_cuts(), "a CTA ends with its cuts unsettled");
      if (piece.tile.count == 0) continue;
      serve<Tiling>(piece, cta);
      waiting.insert({costs[cta], cta});
    }
  }

  void decode() {
    HostLists::write(p, kDecodeList, [&](const Sequence& s) { return ListedWork{decode_work<DecodeTiling>(p, s)}; });
    const auto find = [&](int64_t position) {
      const ListEntry entry = HostLists::find(p, kDecodeList, position);
      return Found{entry.sequence(), entry.begin};
    };
    const Line& line = p.decode_line;
    const int64_t total = heads[kDecodeList].total;
    costs.assign(line.shares * line.adjacent_heads, 0);
    for (int cta = 0; cta < line.shares * line.adjacent_heads; ++cta) {
      const DecodeWork<DecodeTiling> work{cta % line.adjacent_heads};
      Share<DecodeWork<DecodeTiling>> share(total, line.share_size(shared_steps<DecodeTiling>(total)),
                                            cta / line.adjacent_heads);
      for (auto steps = share.next(p, work, find); !steps.empty(); steps = share.next(p, work, find)) {
        if (share.continues(p, steps)) cuts.push_back(share.cut(p, work, steps));
        serve<DecodeTiling>(share.piece(p, work, steps), cta);
      }
    }
  }
};

using TileName = std::tuple<int, int, int>;  // sequence, KV head, first row

TileName name_of(const RowTile& tile) { return {tile.sequence.index, tile.kv_head, tile.first}; }

std::map<TileName, std::vector<Piece>> by_tile(const Run& run) {
  std::map<TileName, std::vector<Piece>> tiles;
  for (const Piece& piece : run.pieces) tiles[name_of(piece.tile)].push_back(piece);
  for (auto& [name, pieces] : tiles) {
    std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) { return a.first_key < b.first_key; });
  }
  return tiles;
}

void require_merged(const Run& run, const std::vector<Piece>& pieces, const std::vector<Cut>& cuts) {
  const RowTile& tile = pieces[0].tile;
  const int count = pieces.size();
  std::set<int> written, read, mergers;
  for (const Piece& piece : pieces) written.insert(piece.slot);
  if (count == 1) return require(pieces[0].slot == kToOutput && cuts.empty(), "a whole tile is not written out");
  if (run.p.batch_invariant) {
    for (int i = 0; i < Splits::count(run.p, tile.sequence); ++i) read.insert(Splits::slot(run.p, tile, i));
    return require(read == written && cuts.empty(), "the splits that are merged are not those that were written");
  }
  for (const Cut& cut : cuts) {
    read.clear();
    for (int i = 0; i < cut.pieces; ++i) read.insert(cut.slot(i));
    require(read == written && cut.tile.count == tile.count, "a merge does not read its tile's pieces");
    require(0 < cut.piece && cut.piece < count && mergers.insert(cut.piece).second, "two CTAs do one part of a merge");
  }
  require(static_cast<int>(mergers.size()) == count - 1, "a part of a merge is left undone");
}

void require_coverage(const Run& run) {
  const Job& p = run.p;
  std::map<TileName, std::vector<Cut>> cuts;
  for (const Cut& cut : run.cuts) cuts[name_of(cut.tile)].push_back(cut);

  std::map<std::pair<int, int>, int> rows_served;
  std::map<int, int> slots;
  for (const auto& [name, pieces] : by_tile(run)) {
    const RowTile& tile = pieces[0].tile;
    int& served = rows_served[{tile.sequence.index, tile.kv_head}];
    require(tile.first == served, "tiles overlap or leave a gap");
    served += tile.count;
    int key = tile.sequence.first_key(p, tile.row(p, 0));
    for (const Piece& piece : pieces) {
      require(piece.first_key == key, "pieces overlap or leave a gap");
      key = piece.end_key;
      require(piece.slot == kToOutput || slots.emplace(piece.slot, tile.count).second, "two pieces have one slot");
    }
    require(key == tile.sequence.end_key(p, tile.row(p, tile.count - 1)), "a tile's last keys are left out");
    require_merged(run, pieces, cuts[name]);
  }
  for (int b = 0; b < p.batch; ++b) {
    const Sequence s = read_sequence(p, b);
    for (int head = 0; head < p.kv_heads; ++head) {
      require(rows_served[{b, head}] == (s.valid ? s.packed_rows(p) : 0), "a sequence's rows are not all served");
    }
  }
  int end = 0;
  for (const auto& [slot, rows] : slots) {
    require(slot >= end && slot + rows <= run.slots, "slots overlap or lie outside the scratch");
    end = slot + rows;
  }
}

int any_sms() { return draw(0, 1) ? 132 : draw(2, 200); }

void paged_coverage() {
  Batch batch = any_batch();
  batch.p.head_dim = batch.p.value_dim = 128 << draw(0, 1);
  if (draw(0, 2) == 0) batch.use_small_blocks();
  require_coverage(Run(batch.job(), draw(0, 2), any_sms()));
}

// A sequence may have more rows than keys, or no keys.
void dense_coverage() {
  Batch batch(draw(1, 8), draw_size(1, 8));
  std::vector<int32_t> key_offsets{0};
  for (int count = draw_size(1, 40); count > 0; --count) {
    batch.add(draw_size(1, 3000), 0);
    key_offsets.push_back(key_offsets.back() + draw_size(1, 1 << draw(1, 17)) - 1);
  }
  batch.p.key_offsets = key_offsets.data();
  batch.p.key_tokens = key_offsets.back();
  batch.p.causal = draw(0, 1);
  batch.p.head_dim = batch.p.value_dim = 128 << draw(0, 1);
  require_coverage(Run(batch.job(), draw(0, 1), any_sms()));
}

void latent_coverage() {
  Batch batch(1, draw_size(1, 140));
  batch.p.max_query_len = draw_size(1, 300);
  for (int count = draw_size(1, 100); count > 0; --count) {
    batch.add(draw_size(1, batch.p.max_query_len), draw_size(1, 1 << 17) - 1);
  }
  require_coverage(Run(batch.job(), draw(0, 1), any_sms(), /*is_latent=*/true));
}

// Cut, the tiles of a sequence would each read its keys from memory.
void whole_waves() {
  for (const int rows : {1, 2}) {
    Batch batch(1, 128);
    for (int count = 0; count < 64; ++count) batch.add(rows, 4096);
    require(Run(batch.job(), true, 132, /*is_latent=*/true).cuts.empty(), "tiles that nearly fill their waves are cut");
  }
}

// Latent decodes of like lengths leave no partial sums, and any others are shared out evenly.
void whole_decodes() {
  for (const int spread : {100, 2000}) {
    Batch batch(1, 16);
    for (int count = 0; count < 130; ++count) batch.add(1, draw(8000 - spread, 8000));
    const Run run(batch.job(), true, 132, /*is_latent=*/true);
    require_coverage(run);
    require(run.cuts.empty() == (spread == 100), "decodes are cut, or left whole, at the wrong spread of lengths");
  }
}

// Tiles that read the same keys find them in the L2 cache only if their CTAs do nothing else before.
void chunk_beside_decodes() {
  Batch batch(8, 4);
  for (int count = draw(20, 100); count > 0; --count) batch.add(1, draw(200, 4000));
  batch.add(draw(33, 64), draw(30000, 60000));
  const Run run(batch.job(), true, 132);
  for (const auto& [cta, kinds] : run.kinds_served) require(kinds.size() == 1, "a CTA serves both lines");
}

// A head's part of a small block is read sooner together with its neighbours'.
void decodes_of_small_blocks() {
  Batch batch(8, 1);
  batch.use_small_blocks();
  for (int count = draw(20, 100); count > 0; --count) batch.add(1, draw(200, 4000));
  batch.add(200, draw(1000, 30000));
  const Run run(batch.job(), true, 132);
  require_coverage(run);
  std::map<std::tuple<int, int, int>, int> heads;  // by sequence, run of four heads and first key
  for (const Piece& piece : run.pieces) {
    const RowTile& tile = piece.tile;
    if (tile.sequence.decodes(run.p)) ++heads[{tile.sequence.index, tile.kv_head / 4, piece.first_key}];
  }
  for (const auto& [keys, count] : heads) require(count == 4, "adjacent heads are cut at different keys");
}

// A KV head whose tiles were partly cut and partly queued would have its keys read from memory twice.
void chunk_of_many_heads() {
  Batch batch(32, 1);
  batch.add(draw(600, 1000), draw(30000, 60000));
  const Run run(batch.job(), true, 132);
  require_coverage(run);
  std::set<int> heads_with_cuts;
  for (const Cut& cut : run.cuts) heads_with_cuts.insert(cut.tile.kv_head);
  const int tiles_per_head = ceil_div(batch.offsets[1], HopperTiling::kSize);
  const size_t fewest_heads = ceil_div(32 * tiles_per_head - 132, tiles_per_head);
  require(heads_with_cuts.size() == fewest_heads, "the tiles that are cut are spread over the KV heads");
}

// The first sequence is cut at the same keys when it is alone, on any card.
void invariance() {
  Batch batch = any_batch();
  batch.p.batch_invariant = true;
  const bool on_hopper = draw(0, 1);
  const auto cut_keys = [&] {
    std::vector<std::tuple<TileName, int, int>> keys;
    for (const auto& [name, pieces] : by_tile(Run(batch.job(), on_hopper, draw(2, 200)))) {
      for (const Piece& piece : pieces) {
        if (piece.tile.sequence.index == 0) keys.emplace_back(name, piece.first_key, piece.end_key);
      }
    }
    return keys;
  };
  const auto together = cut_keys();
  batch.lengths.resize(1);
  batch.offsets.resize(2);
  require(cut_keys() == together, "batch mates move a sequence's cuts");
}

Batch server_traffic(const std::string& kind) {
  Batch batch(1 << draw(0, 4), draw_size(1, 16));
  const int typical = draw_size(64, 4096);
  const int rows = kind == "speculative" ? draw(2, 8) : 1;
  if (kind == "decode" || kind == "speculative" || kind == "mixed") {
    for (int count = draw_size(1, 128); count > 0; --count) batch.add(rows, draw_size(typical, 8 * typical));
    batch.p.max_query_len = kind == "mixed" ? kMaxQueryRows : rows;
  }
  for (int count = kind == "prompts" ? draw_size(1, 8192 / typical) : 0; count > 0; --count) {
    batch.add(draw_size(typical / 2, typical * 2), 0);
  }
  for (int count = kind == "chunks" ? draw(2, 6) : kind == "chunk" || kind == "mixed"; count > 0; --count) {
    batch.add(draw_size(32, 4096), draw_size(1024, 65536));
  }
  return batch;
}

// The busiest CTA's steps over the mean, where it may have as many more as a cut would cost.
void balance(const std::string& kind, double most_on_average, double most_at_worst) {
  constexpr int kDraws = 300;
  double sum = 0;
  for (int round = 0; round < kDraws; ++round) {
    Batch batch = server_traffic(kind);
    const Run run(batch.job(), true, 132);
    const double mean = std::accumulate(run.costs.begin(), run.costs.end(), 0.0) / run.costs.size();
    const double ratio = std::max(*std::max_element(run.costs.begin(), run.costs.end()) / (mean + kCutSteps), 1.0);
    require(ratio <= most_at_worst, (kind + ": one batch is badly balanced, by " + std::to_string(ratio)).c_str());
    sum += ratio;
  }
  require(sum / kDraws <= most_on_average, (kind + ": the mean imbalance is " + std::to_string(sum / kDraws)).c_str());
}

void division() {
  const Divisor divisor(draw(1, INT32_MAX >> draw(0, 30)));
  const int multiple = draw(1, INT32_MAX / divisor.value) * divisor.value;
  for (int n : {0, multiple - 1, multiple, INT32_MAX}) {
    require(n / divisor == n / divisor.value && n % divisor == n % divisor.value, "a quotient is wrong");
  }
}

}  // namespace

int main() {
  for (int round = 0; round < 600; ++round) paged_coverage();
  for (int round = 0; round < 100; ++round) invariance();
  for (const char* kind : {"decode", "speculative", "chunk", "mixed"}) balance(kind, 1.01, 1.15);
  // Among several sequences that prefill, a tile of half a fair part may be queued, and may come last.
  for (const char* kind : {"prompts", "chunks"}) balance(kind, 1.07, 1.6);
  for (int round = 0; round < 100000; ++round) division();
  for (int round = 0; round < 200; ++round) dense_coverage();
  for (int round = 0; round < 200; ++round) latent_coverage();
  whole_waves();
  whole_decodes();
  for (int round = 0; round < 20; ++round) chunk_beside_decodes();
  for (int round = 0; round < 20; ++round) decodes_of_small_blocks();
  for (int round = 0; round < 20; ++round) chunk_of_many_heads();
}
