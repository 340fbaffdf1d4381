// A thread for work that must not hold up the answers to the editor.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace regraft::impl::lsp {

class Worker {
 public:
  /// It should end soon once its argument is true, and must not throw.
  using Task = std::function<void(const std::atomic<bool>& cancelled)>;

  Worker() = default;
  Worker(const Worker&) = delete;
  ~Worker();

  /// Cancels the task with the same key. An urgent task goes before those that wait.
  void submit(const std::string& key, bool urgent, Task task);
  void cancel(const std::string& key);
  /// Cancels all tasks, and waits so long for the one that is running.
  void stop(std::chrono::milliseconds patience);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::string, Task>> waiting_;
  std::optional<std::string> running_;
  std::atomic<bool> cancelled_ = false;
  bool stopped_ = false;
  std::thread thread_{&Worker::run, this};
};

}  // namespace regraft::impl::lsp
