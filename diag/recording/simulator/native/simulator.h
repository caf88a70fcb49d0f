// What the parts of the simulated GPU share. It stands in for CUDA's runtime, driver and libraries, below an
// unchanged torch. Device memory is host memory, and kernels are recorded but never run.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define RUNTIME_CALL(name) CUPTI_RUNTIME_TRACE_CBID_##name
#define LOCKED std::lock_guard<std::recursive_mutex> guard(simulator::mutex())
// Begins every call that needs a working context.
#define NEEDS_CONTEXT \
  if (cudaError_t problem = simulator::enter_context()) return problem

namespace simulator {

// Never destroyed: torch calls CUDA from its own static destructors.
template <class T>
T& forever() {
  static T* value = new T;
  return *value;
}
inline std::recursive_mutex& mutex() { return forever<std::recursive_mutex>(); }

inline int64_t setting(const char* variable, int64_t otherwise) {
  const char* text = getenv(variable);
  return text ? atoll(text) : otherwise;
}

// A fault of real drivers and profilers, which tests turn on by name in DIAG_SIMULATOR_FAULTS.
inline bool has_fault(const char* name) {
  const char* faults = getenv("DIAG_SIMULATOR_FAULTS");
  return faults && strstr(faults, name);
}

// Where a real GPU would hang, a test should fail at once.
[[noreturn]] inline void hang(const char* why) {
  fprintf(stderr, "diag: a real GPU would hang here: %s\n", why);
  _Exit(70);
}

// One piece of work on a stream.
struct Work {
  enum Kind { KERNEL, COPY, MEMSET } kind;
  const char* name = nullptr;
  void* to = nullptr;
  const void* from = nullptr;
  size_t bytes = 0;
  int value = 0;
};

struct Graph {
  unsigned long long id;
  std::vector<Work> nodes;
  bool invalidated = false;
};

struct Stream {
  int device;
  uint32_t id;
  uint64_t busy_until_ns = 0;
  uint64_t work_done = 0;
  Graph* capture = nullptr;
  bool awaits_message = false;  // NCCL's receive is posted on it
};

// An API call, which CUPTI reports when it ends.
struct Call {
  explicit Call(uint32_t callback_id, bool is_driver = false);
  ~Call();
  uint32_t callback_id, correlation;
  bool is_driver;
  uint64_t start_ns;
  std::vector<std::string> device_records;
};

// device.cpp
struct Model {
  std::string name;
  int count, major, minor, multiprocessors, threads_per_multiprocessor, shared_bytes, l2_bytes;
  size_t memory_bytes;
};
const Model& model();
int current_device();
int attribute(int which);
bool has_context(int device);
cudaError_t enter_context();

// errors.cpp
cudaError_t fail(cudaError_t error);
cudaError_t sticky_error();

// memory.cpp
cudaMemoryType memory_type(const void* address, int* device = nullptr);
void move_bytes(const Work& work);

// streams.cpp
uint64_t now_ns();
void spin_until(uint64_t ns);
Stream& stream_of(void* handle);
std::vector<Stream*>& streams();
void run(Call& call, Stream& stream, const Work& work, uint32_t graph_id = 0);
cudaError_t submit(uint32_t callback_id, bool is_driver, void* stream, const Work& work);
cudaError_t launch_kernel(const char* name, void* stream);

// graphs.cpp
cudaError_t refuse_during_capture(Stream* waited_for);

// cupti.cpp
void record(Call& call, const Stream& stream, const Work& work, uint64_t start_ns, uint64_t end_ns, uint32_t graph_id);

}  // namespace simulator
