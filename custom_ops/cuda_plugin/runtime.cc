// A Paddle CustomDevice named cuda_plugin, which lets Paddle's CPU wheel keep tensors on a GPU.
// It brings memory, streams, events and graphs. Paddle's own operators fall back to the CPU, with blocking copies.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstring>
#include <numeric>

#include "paddle/phi/backends/device_ext.h"

namespace {

// A C_Status has no room for a reason.
C_Status check(cudaError_t error) {
  if (error == cudaSuccess) return C_SUCCESS;
  std::fprintf(stderr, "cuda_plugin: %s\n", cudaGetErrorString(error));
  return C_FAILED;
}

// Paddle releases some resources at exit, after CUDA has shut down.
C_Status ignore(cudaError_t) { return C_SUCCESS; }

C_Status is_done(cudaError_t state) { return state == cudaErrorNotReady ? C_FAILED : check(state); }

cudaStream_t raw(C_Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }
cudaEvent_t raw(C_Event event) { return reinterpret_cast<cudaEvent_t>(event); }
cudaGraph_t raw(C_CudaGraph graph) { return reinterpret_cast<cudaGraph_t>(graph); }
cudaGraphExec_t raw(C_GraphExec exec) { return reinterpret_cast<cudaGraphExec_t>(exec); }

// Paddle's allocator grows its pool in the middle of a graph capture, which CUDA allows in relaxed mode only.
struct RelaxedCapture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

size_t device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void add_devices(C_DeviceInterface& api) {
  api.set_device = [](const C_Device device) { return check(cudaSetDevice(device->id)); };
  api.get_device = [](const C_Device device) { return check(cudaGetDevice(&device->id)); };
  api.synchronize_device = [](const C_Device) { return check(cudaDeviceSynchronize()); };
  api.get_device_count = [](size_t* count) {
    *count = device_count();
    return C_SUCCESS;
  };
  api.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + device_count(), 0);
    return C_SUCCESS;
  };
}

void add_streams(C_DeviceInterface& api) {
  api.create_stream = [](const C_Device, C_Stream* stream) {
    return check(cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream), cudaStreamNonBlocking));
  };
  api.destroy_stream = [](const C_Device, C_Stream stream) { return ignore(cudaStreamDestroy(raw(stream))); };
  api.query_stream = [](const C_Device, C_Stream stream) { return is_done(cudaStreamQuery(raw(stream))); };
  api.synchronize_stream = [](const C_Device, C_Stream stream) { return check(cudaStreamSynchronize(raw(stream))); };
  api.stream_wait_event = [](const C_Device, C_Stream stream, C_Event event) {
    return check(cudaStreamWaitEvent(raw(stream), raw(event)));
  };
  api.create_event = [](const C_Device, C_Event* event) {
    return check(cudaEventCreate(reinterpret_cast<cudaEvent_t*>(event)));
  };
  api.record_event = [](const C_Device, C_Stream stream, C_Event event) {
    return check(cudaEventRecord(raw(event), raw(stream)));
  };
  api.destroy_event = [](const C_Device, C_Event event) { return ignore(cudaEventDestroy(raw(event))); };
  api.query_event = [](const C_Device, C_Event event) { return is_done(cudaEventQuery(raw(event))); };
  api.synchronize_event = [](const C_Device, C_Event event) { return check(cudaEventSynchronize(raw(event))); };
}

// Paddle treats a blocking copy as ordered against all earlier and later work on the device.
C_Status copy(const C_Device, void* to, const void* from, size_t bytes) {
  if (check(cudaDeviceSynchronize()) || check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault))) return C_FAILED;
  return check(cudaDeviceSynchronize());
}

C_Status copy_on(const C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  return check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, raw(stream)));
}

void add_memory(C_DeviceInterface& api) {
  api.device_memory_allocate = [](const C_Device, void** data, size_t bytes) {
    const RelaxedCapture allow;
    return check(cudaMalloc(data, bytes));
  };
  api.device_memory_deallocate = [](const C_Device, void* data, size_t) {
    const RelaxedCapture allow;
    return ignore(cudaFree(data));
  };
  api.host_memory_allocate = [](const C_Device, void** data, size_t bytes) {
    return check(cudaMallocHost(data, bytes));
  };
  api.host_memory_deallocate = [](const C_Device, void* data, size_t) { return ignore(cudaFreeHost(data)); };
  api.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
    const RelaxedCapture allow;
    return check(cudaMemGetInfo(free, total));
  };
  api.device_min_chunk_size = [](const C_Device, size_t* bytes) {
    *bytes = 256;  // also the alignment of every tensor
    return C_SUCCESS;
  };
  api.memory_copy_h2d = api.memory_copy_d2h = api.memory_copy_d2d = copy;
  api.async_memory_copy_h2d = api.async_memory_copy_d2h = api.async_memory_copy_d2d = copy_on;
}

// Paddle insists on BLAS handles before a capture, though nothing here uses them.
template <typename Handle, typename... Rest>
C_Status placeholder(const C_Device, Handle* handle, Rest...) {
  static char unused;
  *handle = reinterpret_cast<Handle>(&unused);
  return C_SUCCESS;
}

// "captrue" and "capthure" are Paddle's spellings.
void add_graphs(C_DeviceInterface& api) {
  api.init_blas_handle = placeholder;
  api.init_blaslt_handle = placeholder;
  api.blas_set_math_mode = [](const C_Device, C_BLASHandle, int) { return C_SUCCESS; };
  api.destroy_blas_handle = [](const C_Device, C_BLASHandle) { return C_SUCCESS; };
  api.destroy_blaslt_handle = [](const C_Device, C_BLASLtHandle) { return C_SUCCESS; };

  api.cuda_stream_begin_capture = [](const C_Device, C_Stream stream, C_StreamCaptureMode mode) {
    return check(cudaStreamBeginCapture(raw(stream), static_cast<cudaStreamCaptureMode>(mode)));
  };
  api.cuda_stream_end_captrue = [](const C_Device, C_Stream stream, C_CudaGraph* graph) {
    return check(cudaStreamEndCapture(raw(stream), reinterpret_cast<cudaGraph_t*>(graph)));
  };
  api.cuda_stream_capture_info = [](const C_Device, C_Stream stream, C_StreamCaptureStatus* status,
                                    unsigned long long* id, C_CudaGraph* graph, C_CudaGraphNode*, void**, size_t*) {
    return check(cudaStreamGetCaptureInfo(raw(stream), reinterpret_cast<cudaStreamCaptureStatus*>(status), id,
                                          reinterpret_cast<cudaGraph_t*>(graph)));
  };
  api.cuda_thread_exchange_stream_capthure_mode = [](C_StreamCaptureMode* mode) {
    return check(cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
  };
  api.cuda_graph_get_nodes = [](C_CudaGraph graph, C_CudaGraphNode* nodes, size_t* count) {
    return check(cudaGraphGetNodes(raw(graph), reinterpret_cast<cudaGraphNode_t*>(nodes), count));
  };
  api.cuda_graph_instantiate = [](C_GraphExec* exec, C_CudaGraph* graph, void**, char*, size_t) {
    return check(cudaGraphInstantiate(reinterpret_cast<cudaGraphExec_t*>(exec), raw(*graph)));
  };
  api.get_parameter_setter_for_exec_graph = [](C_CudaGraph, C_GraphHookManager* hooks) {
    *hooks = {};
    return C_SUCCESS;
  };
  api.cuda_graph_launch = [](const C_Device, C_GraphExec exec, C_Stream stream) {
    return check(cudaGraphLaunch(raw(exec), raw(stream)));
  };
  api.cuda_graph_destroy = [](C_CudaGraph graph) { return ignore(cudaGraphDestroy(raw(graph))); };
  api.cuda_graph_exec_destroy = [](C_GraphExec exec) { return ignore(cudaGraphExecDestroy(raw(exec))); };
}

}  // namespace

__attribute__((visibility("default"))) void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("cuda_plugin");
  params->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& api = *params->interface;
  std::memset(&api, 0, sizeof api);
  add_devices(api);
  add_streams(api);
  add_memory(api);
  add_graphs(api);
}
