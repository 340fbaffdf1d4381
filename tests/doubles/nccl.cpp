#include "nccl.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <mutex>

#include "ir/text.hpp"

struct ncclComm {
  std::string name;
};

namespace {

using regraft::impl::testing::nccl_double;

ncclResult_t note(const auto&... parts) {
  static std::mutex mutex;
  const std::scoped_lock alone(mutex);
  nccl_double->log->push_back(regraft::impl::concat(parts...));
  return ncclSuccess;
}

int current_gpu() { return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice().index(); }

/// The double of the GPU gives a stream's name as its handle.
ncclResult_t operation(const std::string& what, std::size_t count, ncclDataType_t type,
                       ncclComm_t comm, cudaStream_t stream) {
  const char* element = type == ncclUint8 ? "bytes" : type == ncclBfloat16 ? "bf16" : "f32";
  note(what, " ", count, " ", element, " in ", comm->name, " on ",
       *reinterpret_cast<const std::string*>(stream));
  return nccl_double->collective_result;
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  std::memset(uniqueId, 0, sizeof *uniqueId);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId /*commId*/, int rank) {
  nccl_double->stuck.wait(true);
  *comm = new ncclComm{regraft::impl::concat("c", nccl_double->communicators.load())};
  note("join ", (*comm)->name, " as ", rank, " of ", nranks, " on cuda:", current_gpu());
  ++nccl_double->communicators;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  note("abort ", comm->name);
  delete comm;
  ++nccl_double->aborts;
  nccl_double->release();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* asyncError) {
  nccl_double->polled_on = current_gpu();
  *asyncError = nccl_double->asynchronous_error;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an error"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "its details"; }
ncclResult_t ncclGroupStart() { return note("{"); }
ncclResult_t ncclGroupEnd() {
  note("}");
  nccl_double->stuck.wait(true);
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* /*sendbuff*/, void* /*recvbuff*/, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return operation("gather", sendcount, datatype, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* /*sendbuff*/, void* /*recvbuff*/, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return operation(op == ncclSum ? "scatter sums of" : "?", recvcount, datatype, comm, stream);
}

ncclResult_t ncclAllReduce(const void* /*sendbuff*/, void* /*recvbuff*/, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return operation(op == ncclSum ? "sum" : "?", count, datatype, comm, stream);
}

ncclResult_t ncclSend(const void* /*sendbuff*/, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return operation(regraft::impl::concat("to ", peer, ":"), count, datatype, comm, stream);
}

ncclResult_t ncclRecv(void* /*recvbuff*/, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return operation(regraft::impl::concat("from ", peer, ":"), count, datatype, comm, stream);
}
