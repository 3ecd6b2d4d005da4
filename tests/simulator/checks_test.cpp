// Each of the simulator's checks fails on its planted fault.

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <gmock/gmock.h>
#include <nccl.h>

#include <future>
#include <thread>

#include "core/kernels/device.h"
#include "tests/simulator/warp/planted_kernels.h"

namespace conclave::simulator {
namespace {

using c10::cuda::getCurrentCUDAStream;
using c10::cuda::getStreamFromPool;

Tensor zeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return at::zeros(shape, at::device(getCurrentCUDAStream().device()).dtype(type));
}

void gather_weights(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
    ncclCommGetAsyncError(comm, &state);
}

void order(cudaStream_t first, cudaStream_t then) {
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  cudaEventRecord(event, first);
  cudaStreamWaitEvent(then, event);
  cudaEventDestroy(event);
}

Tensor heads(at::IntArrayRef shape) { return zeros(shape, at::kBFloat16); }

// It says that no sequence has more than 8 tokens.
void flash(const Tensor& x, const std::vector<int32_t>& starts) {
  const Tensor given = at::tensor(starts, at::kInt).to(x.device());
  at::_flash_attention_forward(x, x, x, given, given, 8, 8, 0, true, false);
}

// The product leaves as many multiprocessors free as NCCL is limited to.
void multiply_beside_nccl(int limit, int cluster) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclConfig_t config{.blocking = 0, .cgaClusterSize = cluster, .maxCTAs = limit};
  ncclComm_t comm = nullptr;
  ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  const Kernels kernels = open_gpu(0)->tuned_kernels({{true, true}, limit});
  std::ignore = kernels.head->run(heads({1, 8}), {heads({8, 8})}, zeros({1}, at::kInt), {}, 0);
}

// A rank of an NCCL communicator, with a stream and a buffer of its own.
struct Rank {
  explicit Rank(int rank = 0, int ranks = 1) {
    static ncclUniqueId id;
    if (rank == 0) ncclGetUniqueId(&id);
    const c10::cuda::CUDAGuard on_own_gpu(static_cast<c10::DeviceIndex>(rank));
    ncclConfig_t config{.blocking = 0};
    ncclCommInitRankConfig(&comm, ranks, id, rank, &config);
    if (ranks == 1) gather_weights(comm);
    order(getCurrentCUDAStream(), stream);
  }

  void start_all_reduce(size_t count = 32) const {
    ncclAllReduce(values.data_ptr(), values.data_ptr(), count, ncclFloat32, ncclSum, comm, stream);
  }

  void all_reduce(size_t count = 32) const {
    gather_weights(comm);
    start_all_reduce(count);
    gather_weights(comm);
  }

  ncclComm_t comm = nullptr;
  c10::cuda::CUDAStream stream = getStreamFromPool(true);
  Tensor values = zeros({32});
};

void during_capture(const std::function<void()>& action) {
  const c10::cuda::CUDAStreamGuard aside(getStreamFromPool());
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  action();
  graph.capture_end();
}

void multiply(cudaDataType_t type, int leading, int k = 8) {
  const Tensor x = zeros({3, 8, 8});
  const float one = 1;
  cublasGemmEx(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, 8, 8, k, &one,
               x[0].data_ptr(), type, leading, x[1].data_ptr(), type, 8, &one, x[2].data_ptr(),
               type, 8, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

Tensor ends(at::ArrayRef<int32_t> values) {
  return at::tensor(values).to(getCurrentCUDAStream().device());
}

struct Fault {
  const char* name;
  const char* message;
  void (*plant)();
};

std::ostream& operator<<(std::ostream& out, const Fault& fault) { return out << fault.name; }

const Fault faults[] = {
    // Kernels.
    {"MisalignedVector", "misaligned access of 16 bytes",
     [] { launch_planted(Planted::misaligned_vector, pointer<float>(zeros({32}))); }},
    {"Overrun", "PlantedKernel .*out of bounds",
     [] { launch_planted(Planted::nothing, pointer<float>(zeros({31}))); }},
    {"HostPointerInAKernel", "PlantedKernel is given host memory",
     [] { launch_planted(Planted::nothing, pointer<float>(at::zeros({32}))); }},
    {"DanglingPointer", "has been freed",
     [] {
       auto* data = pointer<float>(zeros({32}));
       launch_planted(Planted::nothing, data);
     }},
    {"OtherReductions", "do not meet",
     [] { launch_planted(Planted::other_reductions, pointer<float>(zeros({32}))); }},
    {"EarlyExit", "do not meet",
     [] { launch_planted(Planted::early_exit, pointer<float>(zeros({32}))); }},
    {"UnevenTeam", "team of 3",
     [] { launch_planted(Planted::uneven_team, pointer<float>(zeros({32}))); }},
    {"LargeGrid", "grid of 8589934592 warps",
     [] { launch_planted(Planted::nothing, nullptr, int64_t{1} << 33); }},
    {"LargeArguments", "4,096 bytes of arguments", launch_with_large_arguments},
    {"MixedDevices", "both the host and the GPU",
     [] { zeros({4}).index_select(0, at::arange(2)); }},

    // Products.
    {"SumsInBf16", "partial sums in bf16", [] { multiply(CUDA_R_16BF, 8); }},
    {"ShortLeadingDimension", "leading dimension", [] { multiply(CUDA_R_32F, 7); }},
    {"SizePast32Bits", "negative size", [] { multiply(CUDA_R_32F, 8, INT32_MIN); }},
    {"MisalignedGroups", "not aligned to 16 bytes",
     [] {
       at::_grouped_mm(zeros({8, 12}, at::kBFloat16), zeros({1, 12, 8}, at::kBFloat16), ends({8}));
     }},
    {"EmptyGroup", "empty group",
     [] {
       at::_grouped_mm(zeros({8, 8}, at::kBFloat16).t(), zeros({8, 8}, at::kBFloat16),
                       ends({8, 8}));
     }},
    {"HugeGroups", "2.31 elements",
     [] {
       at::_grouped_mm(zeros({1, 8}, at::kBFloat16).expand({1 << 28, 8}),
                       zeros({1, 8, 8}, at::kBFloat16), ends({8}));
     }},
    {"LimitNcclRoundsUp", "promised to NCCL", [] { multiply_beside_nccl(12, 1); }},
    {"NcclInClusters", "clusters of blocks", [] { multiply_beside_nccl(16, 4); }},

    // Flash attention.
    {"FlashInFp32", "bf16 tensors", [] { flash(zeros({8, 2, 8}), {0, 8}); }},
    {"FlashWithOddHeads", "multiple of 8",
     [] { flash(heads({8, 2, 16}).slice(2, 0, 12), {0, 8}); }},
    {"FlashWithWideHeads", "at most 256", [] { flash(heads({8, 2, 264}), {0, 8}); }},
    {"FlashMisaligned", "aligned to 16", [] { flash(heads({8, 2, 12}).slice(2, 0, 8), {0, 8}); }},
    {"FlashTransposed", "contiguous last", [] { flash(heads({8, 8, 8}).mT(), {0, 8}); }},
    {"FlashWithoutSequences", "from 1 to 65,535", [] { flash(heads({8, 2, 8}), {0}); }},
    {"FlashMissesTokens", "rise from 0", [] { flash(heads({8, 2, 8}), {0, 3, 7}); }},
    {"FlashPastItsMaximum", "no sequence exceeds", [] { flash(heads({9, 2, 8}), {0, 9}); }},

    // Streams and collectives.
    {"NewStreamDoesNotWait", "on stream 1 reads memory that aten::zero_ on stream 0 writes",
     [] {
       const Tensor values = zeros({4});
       const c10::cuda::CUDAStreamGuard moved(getStreamFromPool());
       std::ignore = values.sum();
     }},
    {"CollectiveDoesNotWait", "all-reduce .* reads memory that aten::fill_",
     [] {
       const Rank rank;
       rank.values.fill_(1);
       rank.all_reduce();
     }},
    {"ResultReadEarly", "reads memory that NCCL's all-reduce",
     [] {
       const Rank rank;
       rank.all_reduce();
       std::ignore = rank.values.sum();
     }},
    {"BufferChangedInFlight", "PlantedKernel .* memory that NCCL's all-reduce",
     [] {
       const Rank rank;
       rank.all_reduce();
       launch_planted(Planted::nothing, pointer<float>(rank.values));
     }},
    {"BufferFreedInFlight", "freed.* while NCCL's all-reduce", [] { Rank().all_reduce(); }},
    {"EventBeforeTheCallHasSettled", "reads memory that NCCL's all-reduce",
     [] {
       const Rank rank;
       rank.start_all_reduce();
       order(rank.stream, getCurrentCUDAStream());
       gather_weights(rank.comm);
       std::ignore = rank.values.sum();
     }},
    {"CallWhileInProgress", "still in progress",
     [] {
       const Rank rank;
       rank.start_all_reduce();
       rank.start_all_reduce();
     }},
    {"OtherSizes", "differ in the order or size.*all-reduce in fp32 of 64 bytes",
     [] {
       const std::array ranks{Rank(0, 2), Rank(1, 2)};
       ranks[0].all_reduce(32);
       ranks[1].all_reduce(16);
       ranks[0].stream.synchronize();
     }},
    {"OtherOrder", "differ in the order or size.*all-gather",
     [] {
       const std::array ranks{Rank(0, 2), Rank(1, 2)};
       ranks[0].all_reduce(16);
       void* data = ranks[1].values.data_ptr();
       gather_weights(ranks[1].comm);
       ncclAllGather(data, data, 16, ncclFloat32, ranks[1].comm, ranks[1].stream);
       gather_weights(ranks[1].comm);
       ranks[0].stream.synchronize();
     }},
    {"CallAfterAbort", "has been aborted",
     [] {
       const Rank rank;
       ncclCommAbort(rank.comm);
       rank.start_all_reduce();
     }},
    {"PollFromAnotherThread", "during another thread's call",
     [] {
       const Rank rank;
       std::thread([&] {
         while (true) gather_weights(rank.comm);
       }).detach();
       while (true) rank.all_reduce();
     }},

    // Graphs.
    {"CaptureOnTheDefaultStream", "default stream", [] { at::cuda::CUDAGraph().capture_begin(); }},
    {"ItemInCapture", "host waits .*_local_scalar_dense.* during graph capture",
     [] { during_capture([] { zeros({}).item(); }); }},
    {"CopyInCapture", "host waits .*copy to the host.* during graph capture",
     [] { during_capture([] { zeros({2}).cpu(); }); }},
    {"PinningInCapture", "pinned memory is allocated during",
     [] { during_capture([] { at::ones({2}).pin_memory(); }); }},
    {"HandleInCapture", "cuBLAS allocates its handle during",
     [] { during_capture([] { multiply(CUDA_R_32F, 8); }); }},
    {"AllocationOutsideTheGraph", "allocated outside the graph's pool",
     [] { during_capture([] { std::async(std::launch::async, [] { zeros({2}); }).get(); }); }},
    {"FreeingInCapture", "cache is freed during",
     [] { during_capture(c10::cuda::CUDACachingAllocator::emptyCache); }},
    {"NcclInCapture", "NCCL is called during",
     [] {
       const Rank rank;
       during_capture([&] { rank.all_reduce(); });
     }},
    {"CapturedEventQueried", "recorded during graph capture is queried",
     [] {
       cudaEvent_t event = nullptr;
       cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
       during_capture([&] { cudaEventRecord(event, getCurrentCUDAStream()); });
       cudaEventQuery(event);
     }},
    {"GraphOutlivesItsInput", "has been freed",
     [] {
       Tensor input = zeros({4});
       const auto replay = open_gpu(0)->record([&] { input.add_(1); });
       input = Tensor();
       replay();
     }},
};

class Simulator : public testing::TestWithParam<Fault> {};

TEST_P(Simulator, Catches) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(GetParam().plant(), testing::ExitedWithCode(70), GetParam().message);
}

INSTANTIATE_TEST_SUITE_P(Planted, Simulator, testing::ValuesIn(faults),
                         testing::PrintToStringParamName());

TEST(SimulatedGpu, CrashesHostCodeThatFollowsADevicePointer) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Tensor values = zeros({32});
  launch_planted(Planted::nothing, pointer<float>(values));
  EXPECT_DEATH(*static_cast<volatile float*>(values.data_ptr()) = 1, "");
}

TEST(SimulatedGpu, FillsNewTensorsWithNan) {
  zeros({100});
  EXPECT_TRUE(zeros({}).new_empty({100}).isnan().all().item<bool>());
}

TEST(SimulatedGpu, AcceptsACollectiveThatIsOrderedOnBothSides) {
  const std::array ranks{Rank(0, 2), Rank(1, 2)};
  for (const Rank& rank : ranks) {
    launch_planted(Planted::nothing, pointer<float>(rank.values));
    order(getCurrentCUDAStream(), rank.stream);
    rank.all_reduce();  // the first returns although the second has not been called
  }
  for (const Rank& rank : ranks) {
    order(rank.stream, getCurrentCUDAStream());
    EXPECT_TRUE(rank.values.eq(2).all().item<bool>());
  }
}

TEST(SimulatedGpu, FreezesHostValuesIntoAGraphAndRunsNothingDuringCapture) {
  const Tensor sum = zeros({});
  const Tensor on_device = zeros({});
  double on_host = 1;
  const auto replay = open_gpu(0)->record([&] { sum.add_(on_device.add(on_host)); });
  EXPECT_EQ(sum.item<float>(), 0);
  on_host = 100;
  on_device.fill_(10);
  replay();
  replay();
  EXPECT_EQ(sum.item<float>(), 22);
}

}  // namespace
}  // namespace conclave::simulator
