// Lanes as CPU threads, which the host runs ahead of as it does of a GPU.
//
// Under an odd seed the transfers are late: each task holds back until another lane waits for it,
// or for a while. Under an even one the compute lane is, by a pause after each of its events.
#include <ATen/ThreadLocalState.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "runtime/streams.hpp"

namespace regraft::impl::runtime {
namespace {

using std::chrono::microseconds;

constexpr microseconds kLongestHold{200'000};
constexpr microseconds kLongestPause{1'000};

class ThreadStreams final : public Streams {
 public:
  explicit ThreadStreams(std::uint64_t seed) : seed_(seed), dice_(seed) {}
  ~ThreadStreams() override { finish(); }

  void launch(Lane lane, const char* /*label*/, Task task) override {
    const bool ordered = lane != Lane::compute && lane != Lane::copy;
    if (ordered) enqueue(lane, [this, earlier = last_started_] { reach(earlier); });
    enqueue(lane, std::move(task));
    if (ordered) last_started_ = end_of(lane);
  }
  void complete(Lane lane, const char* /*label*/, Task task) override {
    enqueue(lane, std::move(task));
  }
  void record(Lane lane) override {
    events_.push_back(end_of(lane));
    if (lane == Lane::compute && seed_ != 0 && seed_ % 2 == 0)
      enqueue(lane, [pause = up_to(kLongestPause)] { std::this_thread::sleep_for(pause); });
  }
  void wait(Lane lane, std::size_t event) override {
    enqueue(lane, [this, point = events_.at(event)] { reach(point); });
  }
  void block(std::size_t event) override { reach(events_.at(event)); }

  void finish() override {
    for (const Lane lane : kLanes) reach(end_of(lane));
  }
  bool poisons() const override { return seed_ != 0; }

 private:
  /// So many tasks of a lane have ended.
  struct Point {
    Lane lane = Lane::compute;
    std::size_t count = 0;
  };
  struct Queue {
    std::deque<std::pair<Task, microseconds>> tasks;
    std::size_t given = 0, wanted = 0, done = 0;
    std::condition_variable_any news;
  };

  Point end_of(Lane lane) const { return {lane, queues_[lane].given}; }
  microseconds up_to(microseconds most) { return microseconds(dice_() % most.count()); }

  void enqueue(Lane lane, Task task) {
    const bool late = lane != Lane::compute && seed_ % 2 == 1;
    const std::scoped_lock alone(mutex_);
    Queue& queue = queues_[lane];
    queue.tasks.emplace_back(std::move(task), late ? up_to(kLongestHold) : microseconds(0));
    if (queue.given++ == 0)
      threads_[lane] = std::jthread([this, &queue](const std::stop_token& s) { serve(queue, s); });
    queue.news.notify_one();
  }

  void reach(Point point) {
    std::unique_lock lock(mutex_);
    Queue& queue = queues_[point.lane];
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
  ByLane<Queue> queues_;
  ByLane<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Streams> thread_streams(std::uint64_t seed) {
  return std::make_unique<ThreadStreams>(seed);
}

}  // namespace regraft::impl::runtime
