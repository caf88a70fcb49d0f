// Stream capture, and the replay of what was captured.
#include <utility>

#include "simulator.h"

namespace simulator {
namespace {
constexpr uint64_t GRAPH_LAUNCH_CALL_NS = 8000;  // a round figure, like the cost of a kernel's launch
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
unsigned long long graphs_begun = 0;

Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

cudaError_t describe_capture(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                             cudaGraph_t* graph, size_t* dependencies) {
  Graph* capture = stream_of(stream).capture;
  if (!capture) *status = cudaStreamCaptureStatusNone;
  else *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id && capture) *id = capture->id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
}  // namespace

// Waiting for a capturing stream, or for its whole device, is illegal and spoils the capture.
cudaError_t refuse_during_capture(Stream* waited_for) {
  LOCKED;
  cudaError_t refusal = cudaSuccess;
  for (Stream* stream : streams()) {
    if (stream->capture && (waited_for ? stream == waited_for : stream->device == current_device())) {
      stream->capture->invalidated = true;
      refusal = fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return refusal;
}
}  // namespace simulator

using namespace simulator;

extern "C" {
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  NEEDS_CONTEXT;
  Call call(RUNTIME_CALL(cudaStreamBeginCapture_v10000));
  LOCKED;
  stream_of(stream).capture = new Graph{++graphs_begun};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t* captured) {
  Call call(RUNTIME_CALL(cudaStreamEndCapture_v10000));
  LOCKED;
  Graph* graph = stream_of(origin).capture;
  for (Stream* stream : streams())
    if (stream->capture == graph) stream->capture = nullptr;
  bool is_whole = graph && !graph->invalidated;
  *captured = is_whole ? reinterpret_cast<cudaGraph_t>(graph) : nullptr;
  return is_whole ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status, nullptr, nullptr, nullptr);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDA_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  return describe_capture(stream, status, id, graph, dependencies);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph_of(graph).nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  Call call(RUNTIME_CALL(cudaGraphInstantiateWithFlags_v11040));
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete &graph_of(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  NEEDS_CONTEXT;
  Call call(RUNTIME_CALL(cudaGraphLaunch_v10000));
  {
    LOCKED;
    const Graph& graph = graph_of(executable);
    for (const Work& node : graph.nodes) run(call, stream_of(stream), node, graph.id);
  }
  spin_until(call.start_ns + GRAPH_LAUNCH_CALL_NS);
  return cudaSuccess;
}
}
