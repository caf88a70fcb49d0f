// Which GPUs there are, and their contexts. environment.py sets the variables that are read here.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>

#include "simulator.h"

namespace simulator {
namespace {
thread_local int selected_device = 0;
uint64_t devices_with_context = 0;

// A GPU in exclusive-process mode serves one process at a time. A lock file stands for it.
bool claim_exclusive_device() {
  const char* path = getenv("DIAG_SIMULATOR_EXCLUSIVE");
  if (!path || devices_with_context) return true;
  int file = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  if (flock(file, LOCK_EX | LOCK_NB) == 0) return true;
  close(file);
  return false;
}

// values.cpp needs torch, which is loaded by the time that anybody counts the devices.
void load_values() {
  static bool loaded = false;
  const char* library = getenv("DIAG_SIMULATOR_VALUES");
  if (loaded || !library || !dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) return;
  loaded = true;
  void* values = dlopen(library, RTLD_NOW);
  if (values) return reinterpret_cast<void (*)()>(dlsym(values, "diag_simulator_keep_values"))();
  fprintf(stderr, "diag: the simulated GPU cannot start: %s\n", dlerror());
  _exit(70);
}
}  // namespace

const Model& model() {
  static const Model* chosen = new Model{
      getenv("DIAG_SIMULATOR_NAME") ? getenv("DIAG_SIMULATOR_NAME") : "",
      int(setting("DIAG_SIMULATOR_COUNT", 0)),
      int(setting("DIAG_SIMULATOR_MAJOR", 0)),
      int(setting("DIAG_SIMULATOR_MINOR", 0)),
      int(setting("DIAG_SIMULATOR_MULTIPROCESSORS", 0)),
      int(setting("DIAG_SIMULATOR_THREADS", 0)),
      int(setting("DIAG_SIMULATOR_SHARED_BYTES", 0)),
      int(setting("DIAG_SIMULATOR_L2_BYTES", 0)),
      size_t(setting("DIAG_SIMULATOR_MEMORY_BYTES", 0)),
  };
  return *chosen;
}

int current_device() { return selected_device; }
bool has_context(int device) { return devices_with_context >> device & 1; }

cudaError_t enter_context() {
  if (sticky_error()) return fail(sticky_error());
  if (has_context(selected_device)) return cudaSuccess;
  LOCKED;
  if (!claim_exclusive_device()) return fail(cudaErrorDevicesUnavailable);
  devices_with_context |= uint64_t(1) << selected_device;
  return cudaSuccess;
}

// The runtime and the driver number their attributes alike.
int attribute(int which) {
  const Model& gpu = model();
  int reserved_shared_bytes = gpu.major >= 8 ? 1024 : 0;
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 * 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.shared_bytes - reserved_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu.shared_bytes;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMultiProcessorCount: return gpu.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu.threads_per_multiprocessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return gpu.threads_per_multiprocessor / 64;
    case cudaDevAttrL2CacheSize: return gpu.l2_bytes;
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch: return 1;
    case cudaDevAttrComputeMode: return getenv("DIAG_SIMULATOR_EXCLUSIVE") ? cudaComputeModeExclusiveProcess : 0;
    // An A100's for every model. They only keep Inductor's cost estimates from dividing by zero.
    case cudaDevAttrClockRate: return 1410000;
    case cudaDevAttrMemoryClockRate: return 1215000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}
}  // namespace simulator

using namespace simulator;

extern "C" {
cudaError_t cudaGetDeviceCount(int* count) {
  load_values();
  *count = model().count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= model().count) return fail(cudaErrorInvalidDevice);
  selected_device = device;
  return sticky_error() ? cudaSuccess : enter_context();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= model().count) return fail(cudaErrorInvalidDevice);
  cudaDeviceProp& p = *properties = {};
  strncpy(p.name, model().name.c_str(), sizeof p.name - 1);
  p.pciBusID = p.uuid.bytes[15] = device + 1;
  p.totalGlobalMem = model().memory_bytes;
  p.major = model().major;
  p.minor = model().minor;
  p.multiProcessorCount = model().multiprocessors;
  p.l2CacheSize = model().l2_bytes;
  p.unifiedAddressing = p.cooperativeLaunch = 1;
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}
}
