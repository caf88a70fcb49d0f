// The last error of each thread, and errors that stick to the whole context. The words are CUDA's own, because
// torch and diag both read them.
#include "simulator.h"

namespace simulator {
namespace {
thread_local cudaError_t last_error = cudaSuccess;
cudaError_t stuck = cudaSuccess;
}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t sticky_error() { return stuck; }
}  // namespace simulator

using namespace simulator;

extern "C" {
// For tests: what a kernel with a bad index does to a real context.
void diag_simulator_fail_assertion() { stuck = cudaErrorAssert; }

cudaError_t cudaPeekAtLastError() { return stuck ? stuck : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorLaunchTimeout: return "the simulated GPU stopped a loop that keeps reading its values";
    default: return "operation not supported by the simulated GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorDevicesUnavailable: return "cudaErrorDevicesUnavailable";
    case cudaErrorAssert: return "cudaErrorAssert";
    case cudaErrorStreamCaptureUnsupported: return "cudaErrorStreamCaptureUnsupported";
    case cudaErrorStreamCaptureInvalidated: return "cudaErrorStreamCaptureInvalidated";
    default: return "cudaErrorNotSupported";
  }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}
}
