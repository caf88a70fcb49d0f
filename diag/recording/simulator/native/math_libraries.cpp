// cuBLAS and cuFFT. Each call is one kernel with no workspace, and a handle is the stream that it was last given.
#include "simulator.h"

using namespace simulator;

namespace {
constexpr int LIBRARY_EXECUTION_FAILED = 13;  // cuBLAS's number
constexpr size_t HEURISTIC_RESULT_BYTES = 96;
auto& fft_streams() { return forever<std::vector<void*>>(); }
}  // namespace

extern "C" {
// The generated stubs send cuBLAS's and cuDNN's computing routines here.
int diag_simulator_library_kernel(void** handle, const char* name) {
  return launch_kernel(name, *handle) ? LIBRARY_EXECUTION_FAILED : 0;
}

int cublasCreate_v2(void*** handle) {
  *handle = new void*();
  return 0;
}

int cublasSetStream_v2(void** handle, void* stream) {
  *handle = stream;
  return 0;
}

int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* found) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, void* stream) {
  return diag_simulator_library_kernel(&stream, "simulated_cublasLt_gemm");
}

int cufftCreate(int* plan) {
  LOCKED;
  *plan = fft_streams().size();
  fft_streams().push_back(nullptr);
  return 0;
}

int cufftSetStream(int plan, void* stream) {
  LOCKED;
  fft_streams()[plan] = stream;
  return 0;
}

int cufftXtMakePlanMany(int, int, void*, void*, long long, long long, int, void*, long long, long long, int, long long,
                        size_t* workspace_bytes, int) {
  return *workspace_bytes = 0;
}

int cufftXtExec(int plan, void*, void*, int) {
  LOCKED;
  return diag_simulator_library_kernel(&fft_streams()[plan], "simulated_cufft");
}
}
