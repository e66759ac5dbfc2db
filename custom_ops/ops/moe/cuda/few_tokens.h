// The kernels of moe for a call with very few tokens. Any other takes those of chunk.h.
#pragma once

#include "backends/cuda/context.h"
#include "ops/moe/op.h"

namespace fdops::cuda {

bool suits_few_tokens(const MoeProblem& p);

// `activations` is scratch for [tokens * top_k, inner].
void run_few_tokens(const MoeProblem& p, const Context& context, float* activations);

}  // namespace fdops::cuda
