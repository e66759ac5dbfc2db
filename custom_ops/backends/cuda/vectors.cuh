// Runs of elements that move in wide accesses, or single elements where memory is not aligned for that.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/pairs.cuh"

namespace fdops::cuda {

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Vector {
  T elements[kWidth];

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 2 && kWidth > 1) {  // by pairs, which takes bfloat16 fewer instructions
      const float2 pair = unpack_pair<T>(reinterpret_cast<const uint32_t*>(elements)[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return static_cast<float>(elements[i]);
    }
  }
};

// As raw words, since the 16-bit types would be copied one by one.
template <typename V>
__device__ __forceinline__ void copy_vector(void* to, const void* from) {
  using Word = std::conditional_t<sizeof(V) >= 16, uint4, std::conditional_t<sizeof(V) == 8, uint2, V>>;
#pragma unroll
  for (int i = 0; i < sizeof(V) / sizeof(Word); ++i) static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[i];
}

template <int kWidth, typename T>
__device__ __forceinline__ Vector<T, kWidth> load_vector(const T* from) {
  Vector<T, kWidth> vector;
  copy_vector<decltype(vector)>(&vector, from);
  return vector;
}

template <typename T, int kWidth>
__device__ __forceinline__ void store_vector(T* to, const Vector<T, kWidth>& vector) {
  copy_vector<Vector<T, kWidth>>(to, &vector);
}

template <typename T, int kWidth>
__device__ __forceinline__ Vector<T, kWidth> round_vector(const float (&values)[kWidth]) {
  Vector<T, kWidth> vector;
  if constexpr (kWidth == 1 || sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector.elements[i] = T(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2)
      reinterpret_cast<uint32_t*>(&vector)[i / 2] = pack_pair<T>(values[i], values[i + 1]);
  }
  return vector;
}

// sums += more, rounded to T.
template <typename T, int kWidth>
__device__ __forceinline__ void add_vector(Vector<T, kWidth>& sums, const Vector<T, kWidth>& more) {
  if constexpr (kWidth == 1 || sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums.elements[i] = T(sums[i] + more[i]);
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) reinterpret_cast<Pair*>(&sums)[i] += reinterpret_cast<const Pair*>(&more)[i];
  }
}

// Calls visit with a value of the C++ type that a floating-point dtype stands for.
template <typename Visit>
void with_float_type(fdops_dtype dtype, Visit visit) {
  if (dtype == FDOPS_FLOAT32) return visit(float{});
  if (dtype == FDOPS_FLOAT16) return visit(half{});
  visit(nv_bfloat16{});
}

}  // namespace fdops::cuda
