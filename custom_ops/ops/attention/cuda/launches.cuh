// The kernels of one attention call, in order.
//
//   append   writes the new K and V, plans prefill, checks the sequences, and may prepare Q. When no sequence can have
//            two rows, decode appends instead.
//   prefill  attends tiles of many rows; on Hopper it may serve the whole batch
//   decode   attends tiles of up to 64 rows
//   finish   merges the tiles that were cut, zeroes the padding, and turns sequences with bad metadata into NaN
//
// Dense attention has only a planner in place of append, and no decode.
//
// So the first three need only stay in bounds on bad metadata. No CTA ever waits for another of its own grid.
//
// Each kernel lets the next start only once all that came before the call is complete, and after append, only once that
// is too. Hence decode runs beside prefill's tail, and finish reads the metadata early.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/pairs.cuh"
#include "ops/attention/cuda/plan.h"

namespace fdops::cuda {

inline void require_16_bits(const char* name, fdops_dtype dtype) {
  if (dtype == FDOPS_FLOAT32) fail(FDOPS_BAD_TYPE, name, " must have dtype float16 or bfloat16 on a GPU; got float32");
}

// How many CTAs the card runs at once.
int decode_ctas(const Job& p, const Card& card);
int prefill_sm80_ctas(const Job& p, const Card& card);

void launch_append(const Job& p, const Context& context);
void launch_prefill_sm80(const Job& p, const Context& context);
void launch_prefill_sm90(const Job& p, const Context& context);
void launch_decode(const Job& p, const Context& context);
void launch_finish(const Job& p, const Context& context);
void launch_latent_finish(const Job& p, const Context& context);

FDOPS_HOST_DEVICE bool decode_appends(const Job& p) {
  return p.max_query_len == 1 && !p.runs_prefill && !p.shared_keys;
}

// Finish works out a small batch's cuts again, beside decode. That would take too long for a large one.
FDOPS_HOST_DEVICE bool decode_notes_cuts(const Job& p) { return p.batch > 32; }

// Before a prefill kernel, append checks the sequences for finish, if there are no more than this. Each takes a CTA.
constexpr int kMostCheckedByAppend = 512;

// The softmax takes the maximum before it scales, so the scale's sign goes into Q and only its size stays.
__device__ __forceinline__ float scale_sign(const Job& p) { return (p.scale > 0) - (p.scale < 0); }

// Which calls a kernel is compiled for: paged attention with no options, with the norms of Q and K alone, or with any;
// dense attention; or latent attention.
enum class Variant { kPlain, kNorms, kOptions, kDense, kLatent };

// The same job, with constants for all that the variant fixes, so that the compiler drops the other variants' code.
template <Variant kVariant>
__device__ __forceinline__ Job specialized(const Job& job) {
  Job p = kVariant == Variant::kOptions ? job : job.without_options();
  p.paged = kVariant != Variant::kDense;
  if constexpr (kVariant != Variant::kLatent) p.skipped = nullptr;
  if constexpr (kVariant == Variant::kNorms) {
    p.q_norm = job.q_norm;
    p.k_norm = job.k_norm;
  }
  if constexpr (kVariant == Variant::kDense) {
    p.vector_qkv = job.vector_qkv;
    p.causal = job.causal;
    p.lse = job.lse;
    p.rope = {};
    p.v_scale = {};
  } else if constexpr (kVariant == Variant::kLatent) {
    p.vector_qkv = job.vector_qkv;
    p.positions = job.positions;
    p.k_norm = job.k_norm;
  } else {
    p.value_dim = p.head_dim;
  }
  return p;
}

// All that the portable kernels are specialised on. Heads are padded with zeros to kDim.
template <typename Activation, typename Stored, int kPaddedDim, Variant kCalls>
struct Config {
  // Within nested lambdas, nvcc can make decltype a reference for the host alone, whose kernel then does not exist.
  static_assert(!std::is_reference_v<Activation> && !std::is_reference_v<Stored>);
  using T = Activation;
  using Cache = Stored;
  static constexpr int kDim = kPaddedDim;
  static constexpr Variant kVariant = kCalls;
  static constexpr bool kDense = kVariant == Variant::kDense;
  static constexpr bool kQuantized = sizeof(Cache) == 1;
  using Operand = std::conditional_t<kQuantized, half, T>;  // 8-bit values widen cheaply only to float16
};

// Hopper's prefill multiplies e4m3 keys as they are, by a Q that is the sum of two e4m3 terms. That takes the tensor
// cores as long as 16 bits would, and is as exact as bfloat16, but not as float16.
template <typename T, typename Cache>
constexpr bool kSplitsQueries = std::is_same_v<T, nv_bfloat16> && std::is_same_v<Cache, __nv_fp8_e4m3>;

// Calls run(T{}) with the type of the job's activations.
template <typename Run>
void with_activation(fdops_dtype dtype, Run run) {
  dtype == FDOPS_FLOAT16 ? run(half{}) : run(nv_bfloat16{});
}

// Calls run(dim) with the size that the portable kernels pad the job's heads to, as a constant.
template <typename Run>
void with_padded_dim(const Job& p, Run run) {
  if (p.widest_dim() <= 64) return run(std::integral_constant<int, 64>{});
  if (p.widest_dim() <= 128) return run(std::integral_constant<int, 128>{});
  run(std::integral_constant<int, 256>{});
}

// Calls run(T{}, Cache{}) with the types of the job's activations and of its K and V.
template <typename Run>
void with_types(const Job& p, Run run) {
  with_activation(p.dtype, [&](auto activation) {
    if (p.cache_dtype == FDOPS_FLOAT8_E4M3) return run(activation, __nv_fp8_e4m3{});
    if (p.cache_dtype == FDOPS_INT8) return run(activation, int8_t{});
    run(activation, activation);
  });
}

// Each plain kernel takes seconds to compile, so rare calls run the one with options instead. Nearly every model with
// wider heads has options anyway, and an 8-bit cache usually goes with bfloat16.
template <typename T, typename Cache, int kDim>
constexpr bool kHasPlainKernels = kDim <= 128 && (std::is_same_v<T, Cache> || std::is_same_v<T, nv_bfloat16>);

template <typename T, typename Cache, typename Run>
void with_config_of_types(const Job& p, Run run) {
  with_padded_dim(p, [&](auto dim) {
    constexpr int kDim = decltype(dim)::value;
    if constexpr (kHasPlainKernels<T, Cache, kDim>) {
      if (!p.has_options()) return run(Config<T, Cache, kDim, Variant::kPlain>{});
    }
    run(Config<T, Cache, kDim, Variant::kOptions>{});
  });
}

// Calls run(Config<...>{}) with a paged job's.
template <typename Run>
void with_config(const Job& p, Run run) {
  with_types(
      p, [&](auto activation, auto stored) { with_config_of_types<decltype(activation), decltype(stored)>(p, run); });
}

}  // namespace fdops::cuda
