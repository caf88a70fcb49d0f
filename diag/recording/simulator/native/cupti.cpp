// CUPTI's activity records, from which Kineto builds torch.profiler's trace.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <set>
#include <utility>

#include "simulator.h"

namespace simulator {
namespace {
constexpr size_t RECORD_BYTES = 256;  // each record gets a slot of this size, with zeros for newer fields
constexpr int EXTERNAL_KINDS = 8;
constexpr useconds_t CLOCK_FIT_US = 50000;
constexpr uint64_t LATE_CLOCK_NS = 150000;

struct Tracer {
  std::set<CUpti_ActivityKind> enabled;
  std::vector<std::string> records;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  uint8_t* buffer = nullptr;
  size_t capacity = 0;
  // Kineto may want its own clock's ticks in place of nanoseconds.
  CUpti_TimestampCallbackFunc clock = nullptr;
  uint64_t first_ns = 0, first_tick = 0, latest_ns = 0, latest_tick = 0;
  int starts = 0, kernels_to_lose = 0;  // resuming counts as a start
  uint32_t latest_graph_launch = 0;
};
Tracer& tracer() { return forever<Tracer>(); }
std::atomic<uint32_t> calls_made{0};
// Kineto asks to hear of every runtime call only to detach, which it does as the next one returns.
std::atomic<CUpti_CallbackFunc> subscriber_callback{nullptr};
std::atomic<bool> reports_every_call{false};
thread_local std::vector<uint64_t> external_ids[EXTERNAL_KINDS];

bool wants(CUpti_ActivityKind kind) { return tracer().enabled.count(kind); }

template <class Record>
std::string as_bytes(const Record& record) {
  static_assert(sizeof record <= RECORD_BYTES);
  return std::string(reinterpret_cast<const char*>(&record), sizeof record);
}

void sample_clock(uint64_t& ns, uint64_t& tick) {
  uint64_t best = UINT64_MAX;
  for (int attempt = 0; attempt < 100; attempt++) {  // the pair that was read closest together
    uint64_t before = now_ns(), read = tracer().clock(), took = now_ns() - before;
    if (took < best) best = took, ns = before + took / 2, tick = read;
  }
}

void fit_clock() {
  Tracer& t = tracer();
  if (!t.clock) return;
  if (!t.first_ns) {
    sample_clock(t.first_ns, t.first_tick);
    usleep(CLOCK_FIT_US);
  }
  sample_clock(t.latest_ns, t.latest_tick);
}

uint64_t ticks(uint64_t ns) {
  const Tracer& t = tracer();
  if (!t.latest_ns) return ns;
  double per_ns = double(t.latest_tick - t.first_tick) / (t.latest_ns - t.first_ns);
  return t.latest_tick + int64_t(int64_t(ns - t.latest_ns) * per_ns);
}

// Kineto flushes only once it has handed out a buffer, so one is held while tracing.
void hold_buffer() {
  size_t record_limit;
  if (!tracer().buffer && tracer().request) tracer().request(&tracer().buffer, &tracer().capacity, &record_limit);
}

void return_buffer(size_t used) {
  if (tracer().buffer) tracer().complete(nullptr, 0, tracer().buffer, tracer().capacity, used);
  tracer().buffer = nullptr;
}

uint8_t memory_kind(const void* address) {
  switch (memory_type(address)) {
    case cudaMemoryTypeDevice: return CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    case cudaMemoryTypeHost: return CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
    default: return CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
  }
}
}  // namespace

Call::Call(uint32_t callback_id, bool is_driver)
    : callback_id(callback_id), correlation(++calls_made), is_driver(is_driver), start_ns(now_ns()) {}

Call::~Call() {
  if (CUpti_CallbackFunc callback = subscriber_callback; callback && reports_every_call && !is_driver) {
    CUpti_CallbackData data{};
    data.callbackSite = CUPTI_API_EXIT;
    callback(nullptr, CUPTI_CB_DOMAIN_RUNTIME_API, callback_id, &data);
  }
  LOCKED;
  if (!wants(CUPTI_ACTIVITY_KIND_RUNTIME)) return;
  auto& records = tracer().records;
  for (int kind = 0; kind < EXTERNAL_KINDS; kind++) {  // Kineto needs these before the records that they link
    if (external_ids[kind].empty()) continue;
    CUpti_ActivityExternalCorrelation link{};
    link.kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION;
    link.externalKind = CUpti_ExternalCorrelationKind(kind);
    link.externalId = external_ids[kind].back();
    link.correlationId = correlation;
    records.push_back(as_bytes(link));
  }
  std::move(device_records.begin(), device_records.end(), std::back_inserter(records));
  CUpti_ActivityAPI api{};
  api.kind = is_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
  api.cbid = callback_id;
  api.start = ticks(start_ns);
  api.end = ticks(now_ns());
  static const uint32_t process = getpid();
  api.processId = process;
  api.threadId = uint32_t(pthread_self());
  api.correlationId = correlation;
  records.push_back(as_bytes(api));
}

void record(Call& call, const Stream& stream, const Work& work, uint64_t start_ns, uint64_t end_ns, uint32_t graph_id) {
  if (!wants(CUPTI_ACTIVITY_KIND_RUNTIME)) return;
  static const bool hangs = has_fault("graph-hang"), drops = has_fault("dropped-graph-kernels");
  static const bool confuses_ids = has_fault("graph-ids"), is_late = has_fault("late-clock");
  Tracer& t = tracer();
  if (graph_id && hangs) hang("a graph was replayed under the profiler");
  if (work.kind == Work::KERNEL && t.kernels_to_lose) return void(t.kernels_to_lose--);
  if (graph_id && std::exchange(t.latest_graph_launch, call.correlation) == call.correlation && drops) return;
  if (is_late) start_ns += LATE_CLOCK_NS, end_ns += LATE_CLOCK_NS;
  auto keep = [&](auto& activity, CUpti_ActivityKind kind) {
    activity.kind = kind;
    activity.start = ticks(start_ns);
    activity.end = ticks(end_ns);
    activity.deviceId = stream.device;
    activity.contextId = stream.device + 1;
    activity.streamId = stream.id;
    activity.correlationId = graph_id && confuses_ids && t.starts > 1 ? 0 : call.correlation;
    activity.graphId = graph_id;
    call.device_records.push_back(as_bytes(activity));
  };
  if (work.kind == Work::KERNEL) {
    CUpti_ActivityKernel9 kernel{};
    kernel.name = work.name;
    kernel.gridX = kernel.gridY = kernel.gridZ = kernel.blockY = kernel.blockZ = 1;
    kernel.blockX = 128;
    kernel.registersPerThread = 32;
    keep(kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  } else if (work.kind == Work::MEMSET) {
    CUpti_ActivityMemset4 fill{};
    fill.bytes = work.bytes;
    fill.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    keep(fill, CUPTI_ACTIVITY_KIND_MEMSET);
  } else {
    CUpti_ActivityMemcpy5 copy{};
    copy.bytes = work.bytes;
    copy.srcKind = memory_kind(work.from);
    copy.dstKind = memory_kind(work.to);
    if (copy.srcKind != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    else if (copy.dstKind != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    else copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    keep(copy, CUPTI_ACTIVITY_KIND_MEMCPY);
  }
}
}  // namespace simulator

using namespace simulator;

extern "C" {
int diag_simulator_profiler_starts() { return tracer().starts; }

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback, void*) {
  *subscriber = reinterpret_cast<CUpti_SubscriberHandle>(&tracer());
  subscriber_callback = callback;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle, CUpti_CallbackDomain domain) {
  if (domain == CUPTI_CB_DOMAIN_RUNTIME_API) reports_every_call = enable;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  reports_every_call = false;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  tracer().request = request;
  tracer().complete = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  tracer().clock = clock;
  if (has_fault("lost-kernels")) tracer().kernels_to_lose = tracer().starts;
  tracer().starts++;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  LOCKED;
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) {
    fit_clock();
    hold_buffer();
  }
  tracer().enabled.insert(kind);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  LOCKED;
  tracer().enabled.erase(kind);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external_ids[kind].push_back(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t*) {
  if (!external_ids[kind].empty()) external_ids[kind].pop_back();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  *dropped = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  LOCKED;
  Tracer& t = tracer();
  size_t used = 0;
  for (const std::string& record : t.records) {
    if (used + RECORD_BYTES > t.capacity) {
      return_buffer(used);
      used = 0;
    }
    hold_buffer();
    if (!t.buffer) break;
    memset(t.buffer + used, 0, RECORD_BYTES);
    memcpy(t.buffer + used, record.data(), record.size());
    used += RECORD_BYTES;
  }
  t.records.clear();
  return_buffer(used);
  if (wants(CUPTI_ACTIVITY_KIND_RUNTIME)) hold_buffer();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + RECORD_BYTES : buffer;
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}
}
