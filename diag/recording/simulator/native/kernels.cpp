// Kernels that nvcc compiled into torch and its extensions: their names, and their launches.
#include <unordered_map>

#include "simulator.h"

namespace simulator {
namespace {
auto& kernel_names() { return forever<std::unordered_map<const void*, const char*>>(); }

// What <<<...>>> leaves for the launch that follows it.
thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} configured;

const char* name_of(const void* function) {
  LOCKED;
  auto found = kernel_names().find(function);
  return found == kernel_names().end() ? "kernel" : found->second;
}
}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, ...) {
  LOCKED;
  kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configured = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = configured.grid;
  *block = configured.block;
  *shared_bytes = configured.shared_bytes;
  *stream = configured.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_kernel(name_of(function), stream);
}

cudaError_t __cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_kernel(name_of(function), stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_kernel(name_of(function), stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function, void**) {
  return launch_kernel(name_of(function), configuration->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  // CUB refuses a version that it was not compiled for, and torch runs its 8.6 kernels on 8.9.
  attributes->ptxVersion = attributes->binaryVersion = 10 * model().major + std::min(model().minor, 6);
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 4;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0);
}
}
