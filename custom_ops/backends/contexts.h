// The backends that every op has a kernel for. A context is what such a kernel gets besides its problem.
#pragma once

#include "runtime/settings.h"

// FDOPS_API marks what the Paddle library calls in libfdops.so; only what fdops.h declares is public.
// FDOPS_COMPOSED marks a composed kernel, so that the Paddle library does not link while one is missing.
#define FDOPS_COMPOSED __attribute__((visibility("hidden")))

namespace fdops {

// For an op's check_metadata. Defining the reader here would add half a second to the build of each CUDA file.
class HostReader;

namespace cpu {
struct Context;
}

namespace cuda {
struct Context;
}

namespace composed {
class Context;
}

}  // namespace fdops
