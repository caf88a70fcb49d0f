// The little of NVML that torch's allocator and inference servers ask for. build.py links libnvidia-ml to this library.
#include <cstdio>

#include "simulator.h"

using simulator::model;

extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = nullptr;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlInit() { return 0; }  // torch then counts the devices without CUDA, so that a forked child may still use it
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = model().count;
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* device) {
  *device = index + 1;
  return 0;
}
int nvmlDeviceGetName(void*, char* name, unsigned length) {
  snprintf(name, length, "%s", model().name.c_str());
  return 0;
}
int nvmlDeviceGetUUID(uintptr_t device, char* uuid, unsigned length) {
  snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012u", unsigned(device));
  return 0;
}
int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = model().major, *minor = model().minor;
  return 0;
}
int nvmlDeviceGetMemoryInfo(void*, size_t* total_free_and_used) {
  size_t* bytes = total_free_and_used;
  bytes[0] = bytes[1] = model().memory_bytes;
  if (simulator::has_context(simulator::current_device())) cudaMemGetInfo(&bytes[1], &bytes[0]);
  bytes[2] = bytes[0] - bytes[1];
  return 0;
}

// There is no NVLink.
constexpr int NVML_NOT_SUPPORTED = 3;
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NVML_NOT_SUPPORTED; }
}
