#include <cstring>
#include <map>
#include <mutex>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/streams.h"
#include "runtime/values.h"

namespace fdops::cuda {
namespace {

// Built for the same archs as the portable kernels, so whether it loads tells whether they do.
__global__ void probe() {}

Card query(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "reading the device's properties");
  Card card{device};
  std::memcpy(card.name, properties.name, sizeof card.name);
  card.arch = properties.major * 10 + properties.minor;
  card.sms = properties.multiProcessorCount;
  card.shared_bytes_per_sm = static_cast<int>(properties.sharedMemPerMultiprocessor);
  if (card.arch < 80) fail(FDOPS_UNSUPPORTED, card.name, " is sm_", card.arch, "; the kernels need sm_80 or later");

  cudaFuncAttributes attributes;
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, probe); error != cudaSuccess) {
    cudaGetLastError();
    fail(FDOPS_UNSUPPORTED, "this build has no kernels for ", card.name, " (", cudaGetErrorString(error),
         "); rebuild with FDOPS_CUDA_ARCHS=", card.arch, card.arch == 90 ? "a" : "");
  }
  card.can_overlap = attributes.ptxVersion >= 90;
  return card;
}

#ifdef FDOPS_WITH_SM90
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

}  // namespace

const Card& current_card() {
  thread_local const Card* attached = nullptr;
  int device;
  check(cudaGetDevice(&device), "asking for the current device");
  if (attached && attached->id == device) return *attached;

  static std::mutex mutex;
  static std::map<int, Card> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(device);
  if (found == known.end()) {
    found = known.emplace(device, query(device)).first;
  } else {
    // Launches bypass the runtime, which gives a new thread its context only in a call such as this.
    cudaFuncAttributes unused;
    check(cudaFuncGetAttributes(&unused, probe), "attaching to the device");
  }
  attached = &found->second;
  return *attached;
}

Context choose_context(const Settings& settings, Device device, void* stream) {
  const Card& card = current_card();
  if (device.id != card.id) {
    fail(FDOPS_BAD_VALUE, "the tensors must be on the current device, ", Device{FDOPS_CUDA, card.id}, "; got ", device);
  }
  const bool hopper = kHasHopperKernels && card.arch == 90;
  if (settings.backend == Backend::kSm90 && !hopper) {
    fail(FDOPS_UNSUPPORTED, "FDOPS_BACKEND=sm90 needs a Hopper card and a build with FDOPS_CUDA_ARCHS=90a");
  }
  const Backend backend = hopper && settings.backend != Backend::kSm80 ? Backend::kSm90 : Backend::kSm80;
  return {backend, card, stream, card.can_overlap && settings.overlap};
}

HostReader Context::host_reader() const {
  return HostReader([this](void* to, const void* from, int64_t bytes) {
    if (is_capturing(stream)) {
      fail(FDOPS_BAD_VALUE, "FDOPS_CHECK reads from the device, which a graph cannot capture; unset it to capture");
    }
    download(to, from, bytes, stream);
  });
}

}  // namespace fdops::cuda
