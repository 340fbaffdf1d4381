#include <utility>
#include <vector>

#include "runtime/streams.hpp"

namespace regraft::impl::runtime {
namespace {

class InlineStreams final : public Streams {
 public:
  /// No transfer starts on a buffer that the compute lane has not waited for.
  void launch(Lane /*lane*/, const char* /*label*/, Task task) override { task(); }
  void complete(Lane lane, const char* /*label*/, Task task) override {
    put_off_[lane].push_back(std::move(task));
  }
  void record(Lane lane) override { events_.emplace_back(lane, put_off_[lane].size()); }
  void wait(Lane /*lane*/, std::size_t event) override { block(event); }
  void block(std::size_t event) override {
    const auto [lane, count] = events_.at(event);
    while (done_[lane] < count) std::exchange(put_off_[lane][done_[lane]++], nullptr)();
  }

 private:
  ByLane<std::vector<Task>> put_off_;
  ByLane<std::size_t> done_{};
  std::vector<std::pair<Lane, std::size_t>> events_;
};

}  // namespace

std::unique_ptr<Streams> inline_streams() { return std::make_unique<InlineStreams>(); }

}  // namespace regraft::impl::runtime
