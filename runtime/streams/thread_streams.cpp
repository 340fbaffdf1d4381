// Streams as CPU threads, which the host runs ahead of as it does of a GPU.
//
// Under an odd seed the transfers are late: each task holds back until another stream waits for it,
// or for a while. Under an even one the compute stream is, by a pause after each of its events.
#include <ATen/ThreadLocalState.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "streams/streams.hpp"

namespace regraft::impl::runtime {
namespace {

using std::chrono::microseconds;

constexpr microseconds kLongestHold{200'000};
constexpr microseconds kLongestPause{1'000};

class ThreadStreams final : public Streams {
 public:
  explicit ThreadStreams(std::uint64_t seed) : seed_(seed), dice_(seed) {}
  ~ThreadStreams() override { finish(); }

  void launch(StreamRole role, const char* /*label*/, Task task) override {
    const bool ordered = role != StreamRole::compute && role != StreamRole::copy;
    if (ordered) enqueue(role, [this, earlier = last_started_] { reach(earlier); });
    enqueue(role, std::move(task));
    if (ordered) last_started_ = end_of(role);
  }
  void complete(StreamRole role, const char* /*label*/, Task task) override {
    enqueue(role, std::move(task));
  }
  void record(StreamRole role) override {
    events_.push_back(end_of(role));
    if (role == StreamRole::compute && seed_ != 0 && seed_ % 2 == 0)
      enqueue(role, [pause = up_to(kLongestPause)] { std::this_thread::sleep_for(pause); });
  }
  void wait(StreamRole role, std::size_t event) override {
    enqueue(role, [this, point = events_.at(event)] { reach(point); });
  }
  void block(std::size_t event) override { reach(events_.at(event)); }

  void finish() override {
    for (const StreamRole role : kRoles) reach(end_of(role));
  }
  bool poisons() const override { return seed_ != 0; }

 private:
  /// So many tasks of a stream have ended.
  struct Point {
    StreamRole role = StreamRole::compute;
    std::size_t count = 0;
  };
  struct Queue {
    std::deque<std::pair<Task, microseconds>> tasks;
    std::size_t given = 0, wanted = 0, done = 0;
    std::condition_variable_any news;
  };

  Point end_of(StreamRole role) const { return {role, queues_[role].given}; }
  microseconds up_to(microseconds most) { return microseconds(dice_() % most.count()); }

  void enqueue(StreamRole role, Task task) {
    const bool late = role != StreamRole::compute && seed_ % 2 == 1;
    const std::scoped_lock alone(mutex_);
    Queue& queue = queues_[role];
    queue.tasks.emplace_back(std::move(task), late ? up_to(kLongestHold) : microseconds(0));
    if (queue.given++ == 0)
      threads_[role] = std::jthread([this, &queue](const std::stop_token& s) { serve(queue, s); });
    queue.news.notify_one();
  }

  void reach(Point point) {
    std::unique_lock lock(mutex_);
    Queue& queue = queues_[point.role];
    queue.wanted = std::max(queue.wanted, point.count);
    queue.news.notify_one();
    progress_.wait(lock, [&] { return queue.done >= point.count; });
  }

  void serve(Queue& queue, const std::stop_token& stop) {
    const at::ThreadLocalStateGuard like_the_host(state_);
    std::unique_lock lock(mutex_);
    while (queue.news.wait(lock, stop, [&] { return !queue.tasks.empty(); })) {
      auto [task, hold] = std::move(queue.tasks.front());
      queue.tasks.pop_front();
      if (hold.count() > 0)
        queue.news.wait_for(lock, hold, [&] { return queue.wanted > queue.done; });
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      if (++queue.done <= queue.wanted) progress_.notify_all();
    }
  }

  std::uint64_t seed_;
  std::mt19937_64 dice_;
  at::ThreadLocalState state_;
  std::vector<Point> events_;
  Point last_started_;
  std::mutex mutex_;
  std::condition_variable progress_;
  ByRole<Queue> queues_;
  ByRole<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Streams> thread_streams(std::uint64_t seed) {
  return std::make_unique<ThreadStreams>(seed);
}

}  // namespace regraft::impl::runtime
