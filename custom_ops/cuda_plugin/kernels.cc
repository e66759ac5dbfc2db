// The two kernels without which Paddle cannot use a strided view on a device. They have no CPU fallback.
#include "cuda_plugin/strided_copy.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace fdops::plugin {
namespace {

using phi::DenseTensor;

void copy(const phi::CustomContext& context, const DenseTensor& from, DenseTensor& to) {
  PADDLE_ENFORCE_EQ(from.dims(), to.dims(), common::errors::InvalidArgument("A copy needs tensors of one shape."));
  if (from.numel() == 0) return;
  StridedCopy copy{to.data(), from.data(), static_cast<int>(phi::SizeOf(from.dtype())), from.dims().size(),
                   from.numel()};
  for (int axis = 0; axis < copy.rank; ++axis) {
    copy.shape[axis] = from.dims()[axis];
    copy.to_strides[axis] = to.strides()[axis];
    copy.from_strides[axis] = from.strides()[axis];
  }
  cudaError_t error = cudaSetDevice(context.GetPlace().GetDeviceId());
  if (error == cudaSuccess) error = launch(copy, static_cast<cudaStream_t>(context.stream()));
  if (error != cudaSuccess) PADDLE_THROW(common::errors::External("cuda_plugin: %s", cudaGetErrorString(error)));
}

void contiguous(const phi::CustomContext& context, const DenseTensor& input, DenseTensor* out) {
  const phi::DenseTensorMeta meta(input.dtype(), input.dims(), input.layout());
  out->set_meta(meta);
  context.Alloc(out, input.dtype());
  copy(context, input, *out);
}

void strided_copy(const phi::CustomContext& context, const DenseTensor& input, const std::vector<int64_t>& shape,
                  const std::vector<int64_t>& strides, int64_t offset, DenseTensor* out) {
  phi::DenseTensorMeta meta = input.meta();
  meta.dims = common::make_ddim(shape);
  meta.strides = common::make_ddim(strides);
  meta.offset = offset;
  out->set_meta(meta);
  copy(context, input, *out);
}

// Registers one function for every dtype.
template <auto kKernel>
phi::KernelRegistrar registrar(const char* name) {
  using Kernel = phi::KernelImpl<decltype(kKernel), kKernel>;
  return phi::KernelRegistrar(
      phi::RegType::OUTER, name, "cuda_plugin", phi::DataLayout::ALL_LAYOUT,
      phi::KernelArgsParseFunctor<decltype(kKernel)>::Parse, [](const phi::KernelKey&, phi::Kernel*) {},
      Kernel::Compute, reinterpret_cast<void*>(Kernel::VariadicCompute));
}

const auto kContiguous = registrar<contiguous>("contiguous");
const auto kStridedCopy = registrar<strided_copy>("strided_copy");

}  // namespace
}  // namespace fdops::plugin
