// What a CUDA kernel is launched with. It needs no CUDA header. Failures throw fdops::Error.
#pragma once

#include "backends/contexts.h"
#include "runtime/arguments.h"

namespace fdops::cuda {

struct Card {
  int id;
  char name[256];
  int arch;  // 80, 89, 90, ...
  int sms;
  int shared_bytes_per_sm;
  bool can_overlap;  // the code that runs here was compiled with wait_for_previous_kernel in it
};

// The thread's current card. Throws, saying how to rebuild, if this build has no kernels for it.
const Card& current_card();

struct Context {
  static constexpr bool kReadsMetadataOnHost = false;
  static constexpr bool kTakesScratch = true;
  // Each read waits for the stream, and throws during graph capture.
  HostReader host_reader() const;

  // kSm80: the portable kernels alone. kSm90: the Hopper kernels, and the portable ones for what those do not take.
  Backend backend;
  const Card& card;
  void* stream;
  bool overlaps;  // a kernel may start before the one before it has ended
};

// Throws unless `device` is the current card.
Context choose_context(const Settings& settings, Device device, void* stream);

}  // namespace fdops::cuda
