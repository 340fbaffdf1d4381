// The calls that the NCCL transport makes, against recording doubles for NCCL and for the GPU.
#include "nccl/transport.hpp"

#include <ATen/ops/ones.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#include "../doubles/gpu.hpp"
#include "../doubles/nccl.hpp"

#undef CHECK  // LibTorch's
#include "support/catch.hpp"

namespace regraft::impl::testing {
namespace {

using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;
using Log = std::vector<std::string>;

struct Job {
  explicit Job(std::chrono::milliseconds timeout = 1h) : nccl{.log = &gpu.log} {
    nccl_double = &nccl;
    const std::string id = runtime::nccl_unique_id();
    groups = runtime::nccl_transports({{"all", {id, 4, 3}}, {"shard", {id, 2, 1}}},
                                      c10::Device("cuda:1"), timeout);
  }
  Log take_log() const { return std::exchange(gpu.log, {}); }
  void await_abort() const {
    while (nccl.aborts < 2) std::this_thread::sleep_for(1ms);
  }

  RecordingGpu gpu;
  RecordingNccl nccl;
  std::map<std::string, std::shared_ptr<runtime::Transport>> groups;
};

}  // namespace

TEST_CASE("each operation is one group on the current stream, and then has an event") {
  Job job;
  CHECK(job.take_log() == Log{"join c0 as 3 of 4 on cuda:1", "join c1 as 1 of 2 on cuda:1"});
  runtime::Transport& shard = *job.groups["shard"];
  const c10::StreamGuard role(c10::Stream(c10::Stream::UNSAFE, c10::Device("cuda:1"), 5));

  shard.all_gather(at::ones(6), at::ones(3))();
  CHECK(job.take_log() == Log{"{", "gather 12 bytes in c1 on s5", "}", "record e0 on s5"});
  const at::Tensor mean = at::ones(3).mul(6);
  shard.reduce_scatter(mean, at::ones(6), 2)();
  CHECK(job.take_log()[1] == "scatter sums of 3 f32 in c1 on s5");
  CHECK(mean.equal(at::ones(3).mul(3)));
  shard.reduce_scatter(mean, at::ones(6, at::kBFloat16), 2)();
  CHECK(job.take_log()[1] == "scatter sums of 3 bf16 in c1 on s5");
  shard.all_reduce(at::ones(3, at::kComplexFloat))();
  CHECK(job.take_log()[1] == "sum 6 f32 in c1 on s5");
  shard.all_to_all(at::ones(4), at::ones(4), {}, {})();
  CHECK(job.take_log() == Log{"{", "to 0: 8 bytes in c1 on s5", "from 0: 8 bytes in c1 on s5",
                              "to 1: 8 bytes in c1 on s5", "from 1: 8 bytes in c1 on s5", "}",
                              "record e4 on s5"});
  shard.all_to_all(at::ones(5), at::ones(1), std::array<std::int64_t, 2>{1, 0},
                   std::array<std::int64_t, 2>{2, 3})();
  CHECK(job.take_log() == Log{"{", "to 0: 4 bytes in c1 on s5", "from 0: 8 bytes in c1 on s5",
                              "to 1: 0 bytes in c1 on s5", "from 1: 12 bytes in c1 on s5", "}",
                              "record e5 on s5"});
  shard.send(at::ones(3), 1)();
  CHECK(job.take_log()[1] == "to 1: 12 bytes in c1 on s5");
  shard.receive(at::ones(2), 0)();
  CHECK(job.take_log()[1] == "from 0: 8 bytes in c1 on s5");
  CHECK_THROWS_WITH(shard.all_reduce(at::ones(1, at::kBool)), ContainsSubstring("cannot add up"));
  job.groups.clear();
  CHECK(job.take_log() == Log{"{", "abort c0", "abort c1", "}"});
}

TEST_CASE("another communicator waits its turn") {
  Job job;
  job.take_log();
  job.gpu.events_reached = false;
  job.groups["shard"]->all_reduce(at::ones(1));
  job.groups["all"]->all_reduce(at::ones(1));
  CHECK(job.take_log() == Log{"{", "sum 1 f32 in c1 on s0", "}", "record e0 on s0",
                              "s0 waits for e0", "{", "sum 1 f32 in c0 on s0", "}",
                              "record e1 on s0"});
  job.gpu.events_reached = true;
}

TEST_CASE("a call that fails still ends its group, and aborts every communicator") {
  Job job;
  job.take_log();
  job.nccl.collective_result = ncclInvalidArgument;
  CHECK_THROWS_WITH(job.groups["all"]->all_reduce(at::ones(1)),
                    ContainsSubstring("an all-reduce failed: an error (its details)"));
  CHECK_THROWS_WITH(job.groups["shard"]->all_reduce(at::ones(1)), ContainsSubstring("aborted"));
  CHECK(job.take_log() == Log{"{", "sum 1 f32 in c0 on s0", "}", "{", "abort c0", "abort c1", "}"});
}

TEST_CASE("an operation that fails later, or never ends, is aborted with no further call") {
  const bool fails = GENERATE(true, false);
  Job job(fails ? 1h : 300ms);
  job.gpu.events_reached = false;
  const runtime::Completion end = job.groups["all"]->all_gather(at::ones(4), at::ones(1));
  if (fails) job.nccl.asynchronous_error = ncclRemoteError;
  job.await_abort();
  CHECK_THROWS_WITH(end(), ContainsSubstring(fails ? "an all-gather failed"
                                                   : "an all-gather did not end within 300 ms"));
  CHECK(job.nccl.polled_on == 1);
}

TEST_CASE("a call that does not return is freed by the abort") {
  Job job(300ms);
  job.nccl.stuck = true;
  CHECK_THROWS_WITH(job.groups["all"]->all_reduce(at::ones(1)),
                    ContainsSubstring("an all-reduce did not end within 300 ms"));
}

TEST_CASE("joining ends at the timeout if a rank stays away") {
  Job job;
  job.nccl.stuck = true;
  CHECK_THROWS_WITH(runtime::nccl_transports({{"all", {runtime::nccl_unique_id(), 2, 0}}},
                                             c10::Device("cuda:1"), 20ms),
                    ContainsSubstring("not all ranks joined NCCL within 20 ms"));
  job.nccl.release();
  while (job.nccl.communicators < 3) std::this_thread::sleep_for(1ms);
}

}  // namespace regraft::impl::testing
