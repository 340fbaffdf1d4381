#include "lsp/worker.hpp"

#include <utility>

namespace regraft::impl::lsp {

Worker::~Worker() {
  stop({});
  thread_.join();
}

void Worker::submit(const std::string& key, bool urgent, Task task) {
  cancel(key);
  const std::lock_guard lock(mutex_);
  waiting_.emplace(urgent ? waiting_.begin() : waiting_.end(), key, std::move(task));
  changed_.notify_all();
}

void Worker::cancel(const std::string& key) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiting_, [&key](const auto& entry) { return entry.first == key; });
  if (running_ == key) cancelled_ = true;
}

void Worker::stop(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  cancelled_ = stopped_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, patience, [this] { return !running_; });
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopped_ || !waiting_.empty(); });
    if (stopped_) return;
    running_ = waiting_.front().first;
    const Task task = std::move(waiting_.front().second);
    waiting_.pop_front();
    cancelled_ = false;
    lock.unlock();
    task(cancelled_);
    lock.lock();
    running_.reset();
    changed_.notify_all();
  }
}

}  // namespace regraft::impl::lsp
