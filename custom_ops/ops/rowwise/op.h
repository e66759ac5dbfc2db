// A function of each row: none, RMSNorm or SwiGLU. quantize_fp8, rms_norm_fp8 and swiglu_fp8 then quantise it to e4m3,
// with a scale for each row or for each block. rms_norm and swiglu round it to x's dtype.
#pragma once

#include <cmath>

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops {

struct NormWeight {
  const void* data;
  bool is_float32;  // else it has the activations' dtype
};

struct RowwiseProblem {
  enum Kind { kPlain, kRmsNorm, kSwiglu } kind;
  fdops_dtype dtype;
  int64_t rows, columns;  // of out; with kSwiglu a row of x is twice as long
  const void* x;
  Scales given_scale;  // kPlain only; then out_scale is null
  NormWeight weight;   // this and the next three: kRmsNorm only
  const void* residual;
  void* out_sum;
  float eps;
  void* out;
  float* out_scale;
  ScaleBlock scale_block;  // of more than one row with kPlain only
  int64_t matrix_rows;     // for such blocks: x is a stack of matrices with this many rows, and no block spans two
  bool keeps_dtype;        // out has x's dtype, and there are no scales

  // The scales of blocks are a matrix with this many columns.
  FDOPS_HOST_DEVICE int64_t scale_columns() const { return ceil_div<int64_t>(columns, scale_block.columns); }

  // A band is the rows of x that share a row of that matrix.
  FDOPS_HOST_DEVICE int bands_per_matrix() const { return ceil_div<int>(matrix_rows, scale_block.rows); }
  FDOPS_HOST_DEVICE int bands() const { return scale_block.rows == 1 ? rows : rows / matrix_rows * bands_per_matrix(); }
  FDOPS_HOST_DEVICE int band_of(int row) const {
    if (scale_block.rows == 1) return row;
    const int height = matrix_rows;
    return row / height * bands_per_matrix() + row % height / static_cast<int>(scale_block.rows);
  }
  // A band ends where the next one starts.
  FDOPS_HOST_DEVICE int64_t first_row_of(int band) const {
    return band / bands_per_matrix() * matrix_rows + band % bands_per_matrix() * scale_block.rows;
  }

  // What is left to do once out_scale has been written.
  RowwiseProblem with_scales_given() const {
    RowwiseProblem rest = *this;
    rest.given_scale = {out_scale, 1};
    rest.out_scale = nullptr;
    return rest;
  }
};

// The scale of a row or a block whose largest magnitude is given. It is a normal number, or NaN for NaN or Inf.
FDOPS_HOST_DEVICE float fp8_row_scale(float largest) {
  if (largest == 0) return 1;
  if (!(largest <= FLT_MAX)) return NAN;
  return largest / 448 < FLT_MIN ? FLT_MIN : largest / 448;
}

struct RowwiseOutputs {
  TensorType out, out_scale, out_sum;
};

// Of the ops that quantise. The others' `out` has the same shape.
FDOPS_API RowwiseOutputs output_types(RowwiseProblem::Kind kind, const fdops_tensor& x, ScaleBlock block = {});

FDOPS_API RowwiseProblem check(const fdops_quantize_fp8_params& params, Arguments& arguments);
FDOPS_API RowwiseProblem check(const fdops_rms_norm_fp8_params& params, Arguments& arguments);
FDOPS_API RowwiseProblem check(const fdops_swiglu_fp8_params& params, Arguments& arguments);
FDOPS_API RowwiseProblem check(const fdops_rms_norm_params& params, Arguments& arguments);
FDOPS_API RowwiseProblem check(const fdops_swiglu_params& params, Arguments& arguments);
FDOPS_API RowwiseProblem check_metadata(RowwiseProblem problem, HostReader& host, const Settings& settings);

void run(const RowwiseProblem& problem, const cpu::Context& context);
void run(const RowwiseProblem& problem, const cuda::Context& context);
FDOPS_COMPOSED void run(const RowwiseProblem& problem, const composed::Context& context);

// For every op that has an RMSNorm in it.
NormWeight check_norm_weight(const Argument& weight, int64_t size, fdops_dtype activations, const char* why);

}  // namespace fdops
