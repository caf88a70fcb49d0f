// NCCL. A collective is one kernel, and nothing is exchanged: each rank finds that the others hold what it holds.
#include "simulator.h"

using namespace simulator;

namespace {
struct Communicator {
  int ranks, rank;
};
struct UniqueId {
  char bytes[128];
};
constexpr int NCCL_CUDA_ERROR = 1;

size_t element_bytes(int type) {
  static const size_t by_type[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return size_t(type) < std::size(by_type) ? by_type[type] : 1;
}

void copy_elements(const void* from, void* to, size_t count, int type) {
  move_bytes({Work::COPY, nullptr, to, from, count * element_bytes(type)});
}

int collective(const char* name, void* stream) { return launch_kernel(name, stream) ? NCCL_CUDA_ERROR : 0; }
}  // namespace

extern "C" {
int ncclCommInitRank(Communicator** made, int ranks, UniqueId, int rank) {
  *made = new Communicator{ranks, rank};
  return 0;
}

int ncclCommInitRankConfig(Communicator** made, int ranks, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, ranks, id, rank);
}

int ncclCommInitAll(Communicator** made, int ranks, const int*) {
  for (int rank = 0; rank < ranks; rank++) ncclCommInitRank(&made[rank], ranks, {}, rank);
  return 0;
}

int ncclCommSplit(Communicator* whole, int color, int, Communicator** part, void*) {
  *part = color < 0 ? nullptr : new Communicator(*whole);
  return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return 0;
}

int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return 0;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Communicator*, void* stream) {
  copy_elements(from, to, count, type);
  return collective("ncclDevKernel_AllReduce_simulated", stream);
}

int ncclReduce(const void*, void*, size_t, int, int, int, Communicator*, void* stream) {
  return collective("ncclDevKernel_Reduce_simulated", stream);
}

int ncclAllGather(const void* from, char* to, size_t count, int type, Communicator* communicator, void* stream) {
  for (int rank = 0; rank < communicator->ranks; rank++)
    copy_elements(from, to + rank * count * element_bytes(type), count, type);
  return collective("ncclDevKernel_AllGather_simulated", stream);
}

int ncclReduceScatter(const void*, void*, size_t, int, int, Communicator*, void* stream) {
  return collective("ncclDevKernel_ReduceScatter_simulated", stream);
}

int ncclBcast(void*, size_t, int, int, Communicator*, void* stream) {
  return collective("ncclDevKernel_Broadcast_simulated", stream);
}

int ncclBroadcast(const void*, void* to, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return ncclBcast(to, count, type, root, communicator, stream);
}

int ncclSend(const void*, size_t, int, int, Communicator*, void* stream) {
  LOCKED;
  for (Stream* each : streams()) each->awaits_message = false;  // the peer answers what it is sent
  return collective("ncclDevKernel_SendRecv_simulated", stream);
}

int ncclRecv(void*, size_t, int, int, Communicator*, void* stream) {
  stream_of(stream).awaits_message = has_fault("posted-receive");
  return collective("ncclDevKernel_SendRecv_simulated", stream);
}

int ncclAlltoAll(const void* from, void*, size_t count, int type, Communicator* communicator, void* stream) {
  return ncclSend(from, count, type, 0, communicator, stream);
}
}
