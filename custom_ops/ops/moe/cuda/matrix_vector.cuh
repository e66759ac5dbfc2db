// One warp's product of 16 rows of an expert's matrix with one vector, on mma.sync, straight from global memory.
//
// A step takes 32 chunks of 16 bytes along K, as eight runs of four chunks. Lane 4 g + q holds
//   of the vector   chunk 4 g + q. So column g of the MMA's right operand is run g.
//   of the matrix   chunk q of every run, in rows g and g + 8. Each run is a left operand.
// Of run i's product only column i means anything, and that is held by the lanes with q = i / 2.
#pragma once

#include "backends/cuda/integers.h"
#include "backends/cuda/widen.cuh"
#include "ops/moe/cuda/inputs.cuh"

namespace fdops::cuda {

constexpr int kMatrixStepBytes = 512;
constexpr int kMatrixScaleColumns = 128;  // of a lane's two runs of FP8, which share a scale

// All the experts' gate_up, or their down. A scale for each row counts as a block that is as wide as the matrix.
struct ExpertMatrices {
  ExpertMatrices(const MoeProblem& p, const ExpertWeights& weights, int rows, int columns)
      : weights(weights),
        rows(rows),
        columns(columns),
        row_bytes(columns * element_bytes(p.weight_dtype)),
        has_blocks(p.scale_block),
        block_rows(has_blocks ? smaller<int64_t>(p.scale_block.rows, rows) : 1),
        scale_rows(ceil_div(rows, block_rows.value)),
        scale_columns(has_blocks ? ceil_div(columns, kMatrixScaleColumns) : 1) {}

  ExpertWeights weights;
  int rows, columns, row_bytes;
  bool has_blocks;
  Divisor block_rows;
  int scale_rows, scale_columns;
};

// 16 bytes that will not be read again soon.
__device__ __forceinline__ uint4 load_streaming(const void* from) {
  uint4 bits;
  asm volatile("ld.global.cs.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from));
  return bits;
}

// The vector is of type Element, and the activations are of type T.
template <typename T, typename Weight, typename Element>
class MatrixVector {
  static constexpr bool kQuantized = sizeof(Weight) == 1;
  using Operand = std::conditional_t<kQuantized, half, T>;
  static constexpr int kChunk = 16 / sizeof(Weight);  // in columns
  static constexpr int kVectorWords = kChunk * sizeof(Element) / 16;
  static constexpr int kRuns = 8;
  static constexpr int kRun = 4 * kChunk;
  static constexpr int kStep = kRuns * kRun;

  // A chunk as the MMA takes it.
  struct Pairs {
    uint32_t words[kChunk / 2];
  };

 public:
  // This is warp `warp` of the `warps` that take turns at the steps.
  __device__ MatrixVector(const ExpertMatrices& m, int warp, int warps)
      : m_(m), column_(warp * kStep), stride_(warps * kStep) {}

  // Eight from `first_row` on, and eight from `other_row` on.
  __device__ void choose_rows(int expert, int first_row, int other_row) {
    const ExpertMatrices& m = m_;
    to_other_row_ = int64_t{other_row - first_row} * m.columns;
    scales_of_expert_ = m.weights.scales + int64_t{expert} * m.scale_rows * m.scale_columns;
    const int row = first_row + threadIdx.x % 32 / 4;
    first_chunk_ = reinterpret_cast<const Weight*>(m.weights.data) + int64_t{expert * m.rows + row} * m.columns +
                   column_ + threadIdx.x % 4 * kChunk;
    scale_rows_[0] = row / m.block_rows * m.scale_columns;
    scale_rows_[1] = (row + other_row - first_row) / m.block_rows * m.scale_columns;
  }

  // These two start to load a step. The caller does that for the first, before `multiply`.
  __device__ __forceinline__ void load_vector_chunk(const Element* vector) {
    const int column = column_ + threadIdx.x % 32 * kChunk;
#pragma unroll
    for (int i = 0; i < kVectorWords; ++i) {
      vector_words_[i] = column < m_.columns ? reinterpret_cast<const uint4*>(vector + column)[i] : uint4{};
    }
  }

  __device__ __forceinline__ void load_matrix_chunks() {
    const int q = threadIdx.x % 4;
    const int columns_left = m_.columns - column_ - q * kChunk;
    const Weight* const rows[] = {first_chunk_, first_chunk_ + to_other_row_};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        chunks_[run][r] = run * kRun < columns_left ? load_streaming(rows[r] + run * kRun) : uint4{};
      }
    }
    const int block = m_.has_blocks ? min(column_ / kMatrixScaleColumns + q, m_.scale_columns - 1) : 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) scales_[r] = kQuantized ? scales_of_expert_[scale_rows_[r] + block] : 1;
    first_chunk_ += stride_;
  }

  // Asks the L2 cache for the second step. Doing that for every step would slow the stream by a tenth.
  __device__ void prefetch_second_step() const {
    const int skipped = threadIdx.x % 4 * (kStep / 4 - kChunk);  // a lane has a quarter of the step in its rows
    if (column_ + stride_ + threadIdx.x % 4 * kStep / 4 >= m_.columns) return;
    prefetch_to_l2(first_chunk_ + skipped);
    prefetch_to_l2(first_chunk_ + to_other_row_ + skipped);
  }

  // Gives lane 4 g + q the sums of rows g and g + 8. With FP8 weights the vector is quantised, and else rounded to T.
  __device__ float2 multiply(const Element* vector) {
    const uint32_t largest = kQuantized && !m_.has_blocks ? largest_in_vector(vector) : 0;
    float sums[2] = {};
#pragma unroll 1
    for (;;) {
      float scale = 1;
      const Pairs right = right_operand(largest, scale);
      add_step(sums, right, scale);
      column_ += stride_;
      if (column_ >= m_.columns) break;
      load_vector_chunk(vector);
      load_matrix_chunks();
    }
#pragma unroll
    for (float& sum : sums) {
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
    }
    return {sums[0], sums[1]};
  }

 private:
  __device__ uint32_t largest_in_vector(const Element* vector) const {
    uint32_t largest = 0;
#pragma unroll 1
    for (int column = threadIdx.x % 32 * 8; column < m_.columns; column += 32 * 8) {
      float values[8];
      to_floats(load_vector<8>(vector + column), values);
      largest = rowwise::largest_bits(values, largest);
    }
    return __reduce_max_sync(kAllLanes, largest);
  }

  __device__ __forceinline__ Pairs right_operand(uint32_t largest, float& scale) const {
    float values[kChunk];
    to_floats(reinterpret_cast<const Vector<Element, kChunk>&>(vector_words_), values);
    if constexpr (kQuantized) {
      if (m_.has_blocks) largest = rowwise::largest_in_lanes(values, kMatrixScaleColumns / kChunk);
      scale = rowwise::scale_for_e4m3(values, largest);
      const uint2 low = to_e4m3(reinterpret_cast<float (&)[8]>(values[0]));
      const uint2 high = to_e4m3(reinterpret_cast<float (&)[8]>(values[8]));
      return pairs_of({low.x, low.y, high.x, high.y});
    } else {
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) pairs.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      return pairs;
    }
  }

  __device__ static Pairs pairs_of(uint4 chunk) {
    if constexpr (kQuantized) {
      const uint4 low = widen_eight<Weight>(chunk.x, chunk.y);
      const uint4 high = widen_eight<Weight>(chunk.z, chunk.w);
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      return {{chunk.x, chunk.y, chunk.z, chunk.w}};
    }
  }

  // `scale` is that of the lane's own chunk of the vector.
  __device__ __forceinline__ void add_step(float (&sums)[2], const Pairs& right, float scale) const {
    const int q = threadIdx.x % 4;
    float own[4] = {};  // by row, then by the lane's two runs
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Pairs upper = pairs_of(chunks_[run][0]);
      const Pairs lower = pairs_of(chunks_[run][1]);
      // Starting from `own` chains the runs. Else ptxas would work on all of them at once, and spill.
      float product[4] = {};
#pragma unroll
      for (int i = run % 2; i < 4; i += 2) product[i] = own[i];
#pragma unroll
      for (int i = 0; i < kChunk / 2; i += 2) {
        const uint32_t left[] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
        mma<Operand>(product, left, right.words[i], right.words[i + 1]);
      }
#pragma unroll
      for (int i = run % 2; i < 4; i += 2) own[i] = run / 2 == q ? product[i] : own[i];
    }
    const float vector_scale = kQuantized ? __shfl_sync(kAllLanes, scale, 8 * q) : 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) sums[r] = fmaf(own[2 * r] + own[2 * r + 1], scales_[r] * vector_scale, sums[r]);
  }

  const ExpertMatrices& m_;
  int column_;  // the step's first
  const int stride_;
  int64_t to_other_row_;
  const float* scales_of_expert_;
  const Weight* first_chunk_;  // the lane's, in the step that is loaded next
  int scale_rows_[2];
  uint4 vector_words_[kVectorWords];
  uint4 chunks_[kRuns][2];
  float scales_[2];
};

}  // namespace fdops::cuda
