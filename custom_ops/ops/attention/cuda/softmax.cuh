// The online softmax, in base 2, on the accumulator layout that mma.sync and wgmma share: element i of a lane is in
// the warp's row lane / 4 + 8 * (i / 2 % 2), and in column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "backends/cuda/fast_math.cuh"
#include "ops/attention/cuda/launches.cuh"

namespace fdops::cuda {

// nvcc may unroll a big member's `= {}`, or a range-for over it, too late to keep the object in registers.
template <typename T, int kCount>
__device__ __forceinline__ void set_to_zero(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) registers[i] = 0;
}

// What turns the scores of a lane's two rows into base-2 logits.
struct ScoreScale {
  bool caps;
  float before_tanh[2];
  float to_log2[2];

  // A row's scores are also multiplied by its factor, which is positive or NaN.
  __device__ explicit ScoreScale(const Job& p, float2 factors = {1, 1}) {
    const float size = p.scale == 0 ? 1 : fabsf(p.scale);
    const float to_cap = p.softcap > 0 ? size / p.softcap : 0;
    caps = to_cap > 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = r == 0 ? factors.x : factors.y;
      before_tanh[r] = to_cap * factor;
      const float product = (caps ? p.softcap : size * factor) * kLog2e;
      to_log2[r] = product < FLT_MIN ? FLT_MIN : product;  // zero would turn a masked score into NaN
    }
  }

  template <int kCount>
  __device__ void cap(float (&scores)[kCount]) const {
    if (!caps) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = fast_tanh(scores[i] * before_tanh[i / 2 % 2]);
  }
};

// The keys that a lane's two rows see. Rows past the tile's last one count as that one.
struct VisibleKeys {
  int first[2], end[2];

  __device__ void set(const Job& p, const RowTile& tile, int warp_row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = tile.row(p, min(warp_row + static_cast<int>(threadIdx.x % 32 / 4) + 8 * r, tile.count - 1));
      first[r] = tile.sequence.first_key(p, row), end[r] = tile.sequence.end_key(p, row);
    }
  }

  // Replaces what is hidden, since it may be NaN.
  template <int kCount>
  __device__ void mask(float (&scores)[kCount], int first_key) const {
    static_assert(kCount <= 64);
    if (!__any_sync(kAllLanes, first_key < first[1] || first_key + 2 * kCount > end[0])) return;
    const int column = first_key + 2 * (threadIdx.x % 4);
    // Bit 2 j + i of a row stands for its column 8 j + i. Tests of neighbouring bits compile to one instruction.
    const auto before = [&](int key) {
      const int columns = max(key - column, 0);
      return __funnelshift_lc(~0u, 0, columns / 8 * 2 + min(columns % 8, 2));
    };
    const uint32_t seen[] = {before(end[0]) & ~before(first[0]), before(end[1]) & ~before(first[1])};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int bit = 0; bit < kCount / 2; ++bit) {
        float& score = scores[bit / 2 * 4 + 2 * r + bit % 2];
        score = seen[r] & 1u << bit ? score : -INFINITY;
      }
    }
  }
};

// Of kCount pairs of float16, two apart, in a tree.
template <int kCount>
__device__ __forceinline__ half2 sum_of_pairs(const uint32_t* packed) {
  if constexpr (kCount == 1) {
    return reinterpret_cast<const half2&>(*packed);
  } else {
    return __hadd2(sum_of_pairs<kCount / 2>(packed), sum_of_pairs<kCount - kCount / 2>(packed + kCount / 2 * 2));
  }
}

struct Softmax {
  // A row's maximum is only raised once a logit passes it by this much, which after the first keys is seldom.
  // Weights then reach 256, which loses nothing in floating point.
  static constexpr float kSlack = 8;

  RowStats rows[2];  // until total(), each lane's sum covers its own columns only
  float correction[2];
  bool raised;

  // Turns scores into weights, and notes the correction that earlier values need.
  template <int kCount>
  __device__ void update(float (&scores)[kCount], const ScoreScale& scale) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    float logit[] = {fmaxf(top[0], top[1]) * scale.to_log2[0], fmaxf(top[2], top[3]) * scale.to_log2[1]};
    raised = __any_sync(kAllLanes, logit[0] > rows[0].maximum + kSlack || logit[1] > rows[1].maximum + kSlack);
    if (__builtin_expect(raised, false)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        logit[r] = fmaxf(logit[r], __shfl_xor_sync(kAllLanes, logit[r], 1));
        logit[r] = fmaxf(logit[r], __shfl_xor_sync(kAllLanes, logit[r], 2));
        const bool passed = logit[r] > rows[r].maximum + kSlack;
        correction[r] = passed ? fast_exp2(rows[r].maximum - logit[r]) : 1;
        rows[r] = {passed ? logit[r] : rows[r].maximum, __fmul_rn(rows[r].sum, correction[r])};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      RowStats& row = rows[i / 2 % 2];
      scores[i] = fast_exp2(fmaf(scores[i], scale.to_log2[i / 2 % 2], -row.reference()));
      row.sum += scores[i];
    }
  }

  // update() and pack_weights() in one, for pairs [kBegin, kEnd), on the bet that the maximums will do. That spares
  // looking for them. The weights are added to `sums`, which the first pairs set.
  //
  // kAddsHalves adds a step's weights as float16, in half as many instructions. A row's sum is then only good to about
  // 2^-11, which a bfloat16 result does not show.
  template <typename T, int kBegin, int kEnd, bool kAddsHalves = false>
  __device__ void bet(uint32_t* packed, float (&sums)[2], const float* scores, const ScoreScale& scale) const {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      const auto weight = [&](float score) {
        return fast_exp2(fmaf(score, scale.to_log2[i % 2], -rows[i % 2].maximum));
      };
      const float a = weight(scores[2 * i]), b = weight(scores[2 * i + 1]);
      packed[i] = pack_pair<T>(a, b);
      if (!kAddsHalves) sums[i % 2] = i < 2 ? a + b : sums[i % 2] + (a + b);
    }
    if constexpr (kAddsHalves) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float2 pair = __half22float2(sum_of_pairs<(kEnd - kBegin) / 2>(packed + kBegin + r));
        sums[r] = kBegin == 0 ? pair.x + pair.y : sums[r] + (pair.x + pair.y);
      }
    }
  }

  // Takes the sums of a bet if it is won, and `also` holds in every lane. A lost bet's scores need update().
  __device__ bool wins(const float (&sums)[2], bool also = true) {
    constexpr float kLargestSum = 16384;  // so that every weight fits float16
    if (!__all_sync(kAllLanes, also && sums[0] + sums[1] <= kLargestSum)) return false;
    rows[0].sum += sums[0], rows[1].sum += sums[1];
    return true;
  }

  template <int kCount>
  __device__ void correct(float (&values)[kCount]) const {
    if (__builtin_expect(raised, false)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= correction[i / 2 % 2];
    }
  }

  __device__ RowStats total(int r) const {
    float sum = rows[r].sum;
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return {rows[r].maximum, sum};
  }
};

// Rounded in pairs, the accumulator layout is the layout of the next MMA's left operand.
template <typename T, int kCount>
__device__ __forceinline__ void pack_weights(uint32_t (&packed)[kCount / 2], const float (&weights)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) packed[i] = pack_pair<T>(weights[2 * i], weights[2 * i + 1]);
}

}  // namespace fdops::cuda
