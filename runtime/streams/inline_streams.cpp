#include <utility>
#include <vector>

#include "streams/streams.hpp"

namespace regraft::impl::runtime {
namespace {

class InlineStreams final : public Streams {
 public:
  /// No transfer starts on a buffer that the compute stream has not waited for.
  void launch(StreamRole /*role*/, const char* /*label*/, Task task) override { task(); }
  void complete(StreamRole role, const char* /*label*/, Task task) override {
    put_off_[role].push_back(std::move(task));
  }
  void record(StreamRole role) override { events_.emplace_back(role, put_off_[role].size()); }
  void wait(StreamRole /*role*/, std::size_t event) override { block(event); }
  void block(std::size_t event) override {
    const auto [role, count] = events_.at(event);
    while (done_[role] < count) std::exchange(put_off_[role][done_[role]++], nullptr)();
  }

 private:
  ByRole<std::vector<Task>> put_off_;
  ByRole<std::size_t> done_{};
  std::vector<std::pair<StreamRole, std::size_t>> events_;
};

}  // namespace

std::unique_ptr<Streams> inline_streams() { return std::make_unique<InlineStreams>(); }

}  // namespace regraft::impl::runtime
