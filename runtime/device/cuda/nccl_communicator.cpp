#include "runtime/device/cuda/nccl_communicator.h"

#include <millrace/error.h>

#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <nccl.h>

#include <algorithm>
#include <vector>

#include "runtime/device/cuda/cuda_stream.h"

namespace millrace {
namespace {

void require_success(ncclResult_t result, const char* what) {
  if (result != ncclSuccess) {
    throw Error(
        fmt::format("NCCL could not {}: {}. {} (NCCL_DEBUG=INFO tells more; the link "
                    "'copy' needs no NCCL)",
                    what, ncclGetErrorString(result), ncclGetLastError(nullptr)));
  }
}

/// Makes `count` calls as one group, which has to be closed even after a failure.
void as_group(const char* what, std::size_t count,
              c10::function_ref<ncclResult_t(std::size_t)> call) {
  require_success(ncclGroupStart(), what);
  ncclResult_t result = ncclSuccess;
  for (std::size_t i = 0; i < count && result == ncclSuccess; ++i) {
    result = call(i);
  }
  const ncclResult_t launched = ncclGroupEnd();
  require_success(result, what);
  require_success(launched, what);
}

cudaStream_t handle_of(const Stream& stream) {
  return dynamic_cast<const CudaStream&>(stream).handle();
}

ncclDataType_t nccl_type_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return ncclFloat;
    case at::kDouble:
      return ncclDouble;
    case at::kHalf:
      return ncclHalf;
    case at::kBFloat16:
      return ncclBfloat16;
    default:
      throw Error(fmt::format("NCCL cannot add up {}", c10::toString(tensor.scalar_type())));
  }
}

/// Has communicators of its own, because NCCL runs the transfers of one communicator in turn, and
/// one that waits for its data would hold up the other directions.
class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(const std::vector<int>& gpus) : ranks_(gpus.size()) {
    ncclUniqueId id;
    require_success(ncclGetUniqueId(&id), "connect the GPUs");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = kMostNcclBlocks;
    const c10::cuda::CUDAGuard restore(static_cast<at::DeviceIndex>(gpus.front()));
    as_group("connect the GPUs", gpus.size(), [&](std::size_t rank) {
      return cudaSetDevice(gpus[rank]) != cudaSuccess
                 ? ncclUnhandledCudaError
                 : ncclCommInitRankConfig(&ranks_[rank], static_cast<int>(gpus.size()), id,
                                          static_cast<int>(rank), &config);
    });
  }

  ~NcclCommunicator() override { std::ranges::for_each(ranks_, ncclCommDestroy); }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  void transmit(std::span<const at::Tensor> from, Stream& sender, std::span<const at::Tensor> to,
                Stream& receiver) override {
    const int receiving_rank = static_cast<int>(ranks_.size()) - 1;
    as_group("start a transfer", from.size(), [&](std::size_t i) {
      // As bytes, so that every dtype travels.
      const std::size_t bytes = from[i].nbytes();
      if (bytes == 0) {
        return ncclSuccess;
      }
      const ncclResult_t sent = ncclSend(from[i].const_data_ptr(), bytes, ncclUint8, receiving_rank,
                                         ranks_.front(), handle_of(sender));
      return sent != ncclSuccess ? sent
                                 : ncclRecv(to[i].mutable_data_ptr(), bytes, ncclUint8, 0,
                                            ranks_.back(), handle_of(receiver));
    });
  }

  void all_reduce(std::span<const at::Tensor> tensors,
                  std::span<const std::unique_ptr<Stream>> streams) override {
    const ncclDataType_t type = nccl_type_of(tensors.front());
    as_group("start an all-reduce", ranks_.size(), [&](std::size_t rank) {
      void* const numbers = tensors[rank].mutable_data_ptr();
      return ncclAllReduce(numbers, numbers, tensors[rank].numel(), type, ncclSum, ranks_[rank],
                           handle_of(*streams[rank]));
    });
  }

  void check() override {
    for (ncclComm_t rank : ranks_) {
      ncclResult_t state = ncclSuccess;
      require_success(ncclCommGetAsyncError(rank, &state), "report its state");
      require_success(state == ncclInProgress ? ncclSuccess : state, "finish a transfer");
    }
  }

  void abort() noexcept override {
    // As a group: an abort may wait for the other rank's.
    ncclGroupStart();
    std::ranges::for_each(ranks_, ncclCommAbort);
    ncclGroupEnd();
    ranks_.clear();
  }

  [[nodiscard]] bool is_aborted() const override { return ranks_.empty(); }

 private:
  /// The sender's first and the receiver's last; on one GPU they are the same.
  std::vector<ncclComm_t> ranks_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(std::vector<int> gpus) {
  gpus.erase(std::unique(gpus.begin(), gpus.end()), gpus.end());
  return std::make_unique<NcclCommunicator>(gpus);
}

std::string nccl_version() {
  int code = 0;
  require_success(ncclGetVersion(&code), "report its version");
  return fmt::format("{}.{}.{}", code / 10000, code % 10000 / 100, code % 100);
}

}  // namespace millrace
