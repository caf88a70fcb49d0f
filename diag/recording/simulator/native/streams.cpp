// Streams, each with a timeline of its own, and the events between them.
#include <chrono>

#include "simulator.h"

namespace simulator {
namespace {
// What a launch call keeps the host for, and how soon after its start the kernel can run. Both are round figures.
constexpr uint64_t LAUNCH_CALL_NS = 2500, LAUNCH_LATENCY_NS = 4000;
constexpr uint64_t QUEUED_GAP_NS = 300;
// Events measure how much work lies between them, not the clock, so that autotuning chooses alike in every run.
constexpr float EVENT_MS_PER_WORK = 1;
constexpr uint32_t DEFAULT_STREAM_ID = 7, FIRST_STREAM_ID = 13;  // as in real traces

struct Event {
  uint64_t at_ns = 0, work_done = 0;
  Graph* capture = nullptr;
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

Stream* new_stream(uint32_t id) {
  streams().push_back(new Stream{current_device(), id});
  return streams().back();
}

cudaError_t wait_until(uint64_t ns) {
  spin_until(ns);
  return cudaSuccess;
}
}  // namespace

uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

void spin_until(uint64_t ns) {
  while (now_ns() < ns) {
  }
}

std::vector<Stream*>& streams() { return forever<std::vector<Stream*>>(); }

Stream& stream_of(void* handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *static_cast<Stream*>(handle);
  LOCKED;
  Stream*& own = forever<std::map<int, Stream*>>()[current_device()];
  if (!own) own = new_stream(DEFAULT_STREAM_ID);
  return *own;
}

void run(Call& call, Stream& stream, const Work& work, uint32_t graph_id) {
  // Short by default, so that the device never holds the host up. Tests lengthen it to make the device the limit.
  static const uint64_t work_ns = setting("DIAG_SIMULATOR_KERNEL_NS", 100);
  move_bytes(work);
  uint64_t start_ns = std::max(call.start_ns + LAUNCH_LATENCY_NS, stream.busy_until_ns + (graph_id ? 0 : QUEUED_GAP_NS));
  stream.busy_until_ns = start_ns + work_ns;
  stream.work_done++;
  record(call, stream, work, start_ns, stream.busy_until_ns, graph_id);
}

cudaError_t submit(uint32_t callback_id, bool is_driver, void* handle, const Work& work) {
  NEEDS_CONTEXT;
  Call call(callback_id, is_driver);
  spin_until(call.start_ns + LAUNCH_CALL_NS);
  LOCKED;
  Stream& stream = stream_of(handle);
  if (!stream.capture) run(call, stream, work);
  else if (stream.capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  else stream.capture->nodes.push_back(work);
  return cudaSuccess;
}

cudaError_t launch_kernel(const char* name, void* stream) {
  return submit(RUNTIME_CALL(cudaLaunchKernel_v7000), false, stream, {Work::KERNEL, name});
}
}  // namespace simulator

using namespace simulator;

extern "C" {
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  NEEDS_CONTEXT;
  LOCKED;
  *stream = reinterpret_cast<cudaStream_t>(new_stream(FIRST_STREAM_ID + streams().size()));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return now_ns() < stream_of(stream).busy_until_ns ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  NEEDS_CONTEXT;
  Call call(RUNTIME_CALL(cudaStreamSynchronize_v3020));
  Stream& stream = stream_of(handle);
  if (cudaError_t refusal = refuse_during_capture(&stream)) return refusal;
  return wait_until(stream.busy_until_ns);
}

cudaError_t cudaDeviceSynchronize() {
  NEEDS_CONTEXT;
  Call call(RUNTIME_CALL(cudaDeviceSynchronize_v3020));
  if (cudaError_t refusal = refuse_during_capture(nullptr)) return refusal;
  uint64_t done_ns = 0;
  {
    LOCKED;
    for (Stream* stream : streams()) {
      if (stream->device != current_device()) continue;
      if (stream->awaits_message) hang("the whole device was synchronised while a receive was posted");
      done_ns = std::max(done_ns, stream->busy_until_ns);
    }
  }
  return wait_until(done_ns);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  function(data);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  LOCKED;
  Stream& stream = stream_of(handle);
  event_of(event) = {stream.busy_until_ns, stream.work_done, stream.capture};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return now_ns() < event_of(event).at_ns ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  NEEDS_CONTEXT;
  Call call(RUNTIME_CALL(cudaEventSynchronize_v3020));
  return wait_until(event_of(event).at_ns);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = EVENT_MS_PER_WORK * std::max<int64_t>(event_of(end).work_done - event_of(start).work_done, 1);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  LOCKED;
  Stream& stream = stream_of(handle);
  const Event& awaited = event_of(event);
  auto is_recording = [&](Stream* other) { return awaited.capture && other->capture == awaited.capture; };
  if (std::any_of(streams().begin(), streams().end(), is_recording)) stream.capture = awaited.capture;
  stream.busy_until_ns = std::max(stream.busy_until_ns, awaited.at_ns);
  return cudaSuccess;
}
}
