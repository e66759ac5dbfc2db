// The ring of tiles through which Hopper's absorbed kernel reads the cache, and how a warp fills its part of a tile.
//
// A piece's first turn in the ring holds its queries, and each further turn 64 keys. A tile has eight groups of eight
// rows. A group has nine slabs of 64 dimensions, eight for the latent and one for the rotated part, and each slab is
// swizzled by itself. So one box of TMA brings a group's latents from wherever its block is, for any block size that is
// a multiple of 8. TMA fills with zeros what a smaller size, a bad block or the end of the keys leaves empty.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/widen.cuh"
#include "ops/latent_attention/cuda/launches.cuh"

namespace fdops::cuda::mla {

constexpr int kSize = HopperAbsorbedTiling::kSize;  // rows, and keys
constexpr int kStages = 3;
constexpr int kGroups = kSize / 8;
constexpr int kRopeSlab = kLatentSlabs;

using Slab = char[8 * 128];
using Group = Slab[kLatentSlabs + 1];

struct Tile {
  Group groups[kGroups];

  // The shuffle puts it in uniform registers. Otherwise ptxas works out all that derive from it at once, and spills.
  __device__ uint64_t descriptor() const {
    const uint64_t descriptor = wgmma_descriptor(groups, sizeof(Slab), sizeof(Group));
    return descriptor >> 32 << 32 | __shfl_sync(kAllLanes, uint32_t(descriptor), 0);
  }

  // Of the 16 bytes that this lane names when its warp moves 16 rows of the first 16 dimensions as four matrices.
  __device__ static uint32_t matrix_offset(int first_row) {
    const int row = first_row + threadIdx.x % 16;
    return row / 8 * sizeof(Group) + swizzled<128>(row % 8, threadIdx.x % 32 / 16);
  }
};

struct Ring {
  Tile tiles[kStages];
  Slab query_ropes[kGroups];  // which stay for the whole piece

  // Each completes once for each turn at its stage.
  Barrier landed[kStages];
  Barrier widened[kStages];  // with an FP8 cache
  Barrier scored[kStages];   // the scorer has taken the queries, or has left the keys' weights

  __device__ void init() {
    for (Barrier& barrier : landed) barrier.init(kGroups);
    for (Barrier& barrier : widened) barrier.init(kGroups);
    for (Barrier& barrier : scored) barrier.init(4 + 32);  // its warps, and the lanes that write corrections
  }

  template <typename Cache>
  __device__ Barrier& ready(int stage) {
    return sizeof(Cache) == 1 ? widened[stage] : landed[stage];
  }
};

// The boxes are a group's latents, and its rotated parts.
struct RowMaps {
  CUtensorMap latents, ropes;
};

struct TileMaps {
  RowMaps queries, keys;
};

// One of the eight warps that each fill one group of every tile.
template <typename T, typename Cache>
class GroupCopier {
  static constexpr int kNoRows = -8;  // a box that lies outside its tensor
  static constexpr int kLandedSlabBytes = 8 * 64 * sizeof(Cache);
  // FP8 lands in the second half of its group, so that widening the slabs in order overwrites only what has been read.
  static constexpr int kLandingOffset = sizeof(Cache) == 1 ? sizeof(Group) / 2 : 0;

 public:
  __device__ GroupCopier(const Job& p, const TileMaps& maps, Ring& ring, int group)
      : p_(p), maps_(maps), ring_(ring), group_(group) {}

  // Fills the empty ring with a piece's queries and its first keys.
  __device__ void start(const Piece& piece, Cursor turn) {
    if (piece.tile.count == 0) return;
    look_up(piece, piece.first_key);
    const int row = 8 * group_ < piece.tile.count ? piece.tile.output(p_, 0) + 8 * group_ : kNoRows;
    copy(maps_.queries, row, cute::TMA::CacheHintSm90::EVICT_NORMAL, turn.stage, sizeof(Group), own_group(turn.stage),
         ring_.query_ropes[group_]);
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      turn.advance(kStages);
      copy_keys(piece, piece.first_key + step * kSize, turn.stage);
    }
  }

  // Starts to copy the piece's next tile, if it has one. That begins at `first_key`.
  __device__ void copy_keys(const Piece& piece, int first_key, int stage) {
    if (first_key >= piece.end_key) return;
    const int row = cache_row(p_, block_, 0, (first_key + 8 * group_) % p_.per_block);
    using Hint = cute::TMA::CacheHintSm90;
    const Hint hint = piece.tile.sequence.decodes(p_) ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
    char* to = own_group(stage) + kLandingOffset;
    copy(maps_.keys, row < 0 ? kNoRows : row, hint, stage, sizeof(Group) - kLandingOffset, to,
         to + kRopeSlab * kLandedSlabBytes);
    look_up(piece, first_key + kSize);  // now, so that the table's entry has a whole step's time to arrive
  }

  // Makes a turn ready for the scorer, unless TMA alone does.
  __device__ void widen(Cursor turn, bool holds_keys) const {
    if constexpr (sizeof(Cache) == 1) {
      const int lane = threadIdx.x % 32;
      char* group = own_group(turn.stage);
      ring_.landed[turn.stage].wait(turn.phase);
#pragma unroll
      for (int slab = 0; slab <= kRopeSlab && holds_keys; ++slab) {
        const uint4 bytes = reinterpret_cast<const uint4*>(group + kLandingOffset + slab * kLandedSlabBytes)[lane];
        __syncwarp();
        const uint32_t offset = swizzled<128>(lane / 4, lane % 4 * 2);
        *reinterpret_cast<uint4*>(group + slab * sizeof(Slab) + offset) = widen_e4m3<T>(bytes.x, bytes.y);
        *reinterpret_cast<uint4*>(group + slab * sizeof(Slab) + (offset ^ 16)) = widen_e4m3<T>(bytes.z, bytes.w);
      }
      cutlass::arch::fence_view_async_shared();
      arrive_as_warp(ring_.widened[turn.stage]);
    }
  }

 private:
  __device__ char* own_group(int stage) const { return ring_.tiles[stage].groups[group_][0]; }

  __device__ void look_up(const Piece& piece, int first_key) {
    const int key = first_key + 8 * group_;
    block_ = key < piece.end_key ? piece.tile.sequence.table(p_)[key / p_.per_block] : -1;
  }

  __device__ void copy(const RowMaps& maps, int row, cute::TMA::CacheHintSm90 hint, int stage, int bytes, char* latents,
                       char* ropes) const {
    if (cute::elect_one_sync()) {
      auto* landed = reinterpret_cast<uint64_t*>(&ring_.landed[stage]);
      Barrier::arrive_and_expect_tx(landed, bytes);
      cute::SM90_TMA_LOAD_3D::copy(&maps.latents, landed, uint64_t(hint), latents, 0, row, 0);
      cute::SM90_TMA_LOAD_2D::copy(&maps.ropes, landed, uint64_t(hint), ropes, 0, row);
    }
    __syncwarp();
  }

  const Job& p_;
  const TileMaps& maps_;
  Ring& ring_;
  const int group_;
  int block_;  // of this group's keys in the next tile
};

}  // namespace fdops::cuda::mla
