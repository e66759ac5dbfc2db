// The online softmax, in base 2, on the accumulator layout that mma.sync and wgmma share: element i of a lane is in
// the warp's row lane / 4 + 8 * (i / 2 % 2), and in column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/attention/stages.cuh"

namespace fdops::cuda {

constexpr float kLog2e = 1.44269504088896341f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The softmax takes the maximum before it scales, so the scale's sign goes into Q and only its size stays.
__device__ __forceinline__ float scale_sign(const Job& p) { return (p.scale > 0) - (p.scale < 0); }

struct ScoreScale {
  float before_tanh;  // 0 without a softcap
  float to_log2;

  __device__ explicit ScoreScale(const Job& p) {
    const float size = p.scale == 0 ? 1 : fabsf(p.scale);
    before_tanh = p.softcap > 0 ? size / p.softcap : 0;
    to_log2 = (before_tanh > 0 ? p.softcap : size) * kLog2e;
  }

  template <int kCount>
  __device__ void cap(float (&scores)[kCount]) const {
    if (before_tanh == 0) return;
#pragma unroll
    for (float& score : scores) score = tanhf(score * before_tanh);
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
    const bool hides_first = first_key < first[1];
    if (!__any_sync(kAllLanes, hides_first || first_key + 2 * kCount > end[0])) return;
    const int column = first_key + 2 * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = i / 4 * 8 + i % 2 < end[i / 2 % 2] - column ? scores[i] : -INFINITY;
    if (!__any_sync(kAllLanes, hides_first)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = i / 4 * 8 + i % 2 < first[i / 2 % 2] - column ? -INFINITY : scores[i];
  }
};

// One row's running maximum of the base-2 logits, and its sum of exp2(logit - maximum).
struct RowStats {
  float maximum = -INFINITY, sum = 0;

  // While a row has seen no key, subtracting its maximum would give NaN.
  __device__ float reference() const { return maximum == -INFINITY ? 0 : maximum; }

  // Adds another part of the same row. Returns the factors for this part's values and for the other's.
  __device__ float2 merge(RowStats other) {
    const float own = maximum;
    maximum = fmaxf(own, other.maximum);
    const float2 factors{fast_exp2(own - reference()), fast_exp2(other.maximum - reference())};
    sum = fmaf(sum, factors.x, __fmul_rn(other.sum, factors.y));
    return factors;
  }

  // Adds the sink, writes the log-sum-exp if asked to, and returns the factor that turns values into the output.
  __device__ float finish(const Job& p, int kv_head, int head, int output, bool write_lse) {
    const float factor = p.sinks ? merge({p.sinks[head] * kLog2e, 1}).x : 1;
    if (p.lse && write_lse) p.lse[output] = (maximum + __log2f(sum)) * (1 / kLog2e);
    return __fdividef(p.v_scale.data ? factor * p.v_scale[kv_head] : factor, sum);
  }
};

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
    float logit[] = {fmaxf(top[0], top[1]) * scale.to_log2, fmaxf(top[2], top[3]) * scale.to_log2};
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
      scores[i] = fast_exp2(fmaf(scores[i], scale.to_log2, -row.reference()));
      row.sum += scores[i];
    }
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

// Four neighbouring dimensions of one row, summed over some of its keys.
struct PartialRow {
  RowStats stats;
  float4 values = {};

  __device__ void merge(const PartialRow& other) {
    const float2 factors = stats.merge(other.stats);
    const auto mix = [&](float& own, float more) { own = fmaf(own, factors.x, __fmul_rn(more, factors.y)); };
    mix(values.x, other.values.x), mix(values.y, other.values.y);
    mix(values.z, other.values.z), mix(values.w, other.values.w);
  }

  template <typename T>
  __device__ void write(const Job& p, const RowTile& tile, int row, int dim) {
    const int output = tile.output(p, row);
    const float factor = stats.finish(p, tile.kv_head, tile.head(p, row), output, dim == 0);
    *reinterpret_cast<uint2*>(static_cast<T*>(p.out) + int64_t{output} * p.head_dim + dim) = {
        pack_pair<T>(values.x * factor, values.y * factor), pack_pair<T>(values.z * factor, values.w * factor)};
  }
};

}  // namespace fdops::cuda
