#include "executor/run_log.hpp"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <map>

namespace regraft::impl::runtime {
namespace {

/// What outlives its registers for longer is the caller's, and is looked at between runs.
constexpr std::size_t kMostDropped = 64;

const c10::Storage* storage_of(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().has_storage() ? &value.toTensor().storage() : nullptr;
}

}  // namespace

void RunLog::begin_run() {
  erase_if(live_, [this](auto& entry) {
    entry.second.registers = 0;
    return close_if_freed(entry.second);
  });
  dropped_.clear();
  now_ = {seconds_.size(), 0};
  seconds_.emplace_back();
}

void RunLog::spend(std::size_t position, Seconds seconds) {
  std::vector<Seconds>& run = seconds_.back();
  if (position >= run.size()) run.resize(position + 1);
  run[position].work += seconds.work;
  run[position].wait += seconds.wait;
}

void RunLog::reach(std::size_t position) {
  std::erase_if(dropped_, [this](const c10::StorageImpl* storage) {
    const auto found = live_.find(storage);
    if (found == live_.end() || found->second.registers > 0) return true;
    return close_if_freed(found->second) && live_.erase(storage) > 0;
  });
  if (dropped_.size() > kMostDropped)
    dropped_.erase(dropped_.begin(), dropped_.end() - kMostDropped);
  now_.second = position;
}

void RunLog::hold(const c10::IValue& value, std::string_view name) {
  const c10::Storage* const storage = storage_of(value);
  if (storage == nullptr) return;
  auto found = live_.find(storage->unsafeGetStorageImpl());
  if (found == live_.end()) {
    const Watch watch{storage->getWeakStorageImpl(), allocations_.size()};
    found = live_.emplace(storage->unsafeGetStorageImpl(), watch).first;
    allocations_.push_back({name, storage->nbytes(), now_});
  }
  ++found->second.registers;
}

void RunLog::drop(const c10::IValue& value) {
  const c10::Storage* const storage = storage_of(value);
  const auto found = storage == nullptr ? live_.end() : live_.find(storage->unsafeGetStorageImpl());
  if (found == live_.end() || found->second.registers == 0) return;
  if (--found->second.registers == 0) dropped_.push_back(found->first);
}

void RunLog::add_scratch(std::size_t bytes, std::string_view name) {
  if (bytes > 0) allocations_.push_back({name, bytes, now_, now_});
}

std::size_t RunLog::transient_peak() {
  begin_run();
  std::size_t live = 0, peak = 0;
  std::multimap<Moment, std::size_t> endings;
  for (const Allocation& each : allocations_) {
    if (!each.last) continue;
    for (; !endings.empty() && endings.begin()->first < each.first; endings.erase(endings.begin()))
      live -= endings.begin()->second;
    endings.emplace(*each.last, each.bytes);
    live += each.bytes;
    peak = std::max(peak, live);
  }
  return peak;
}

bool RunLog::close_if_freed(const Watch& watch) {
  if (!watch.storage.expired()) return false;
  allocations_[watch.allocation].last = now_;
  return true;
}

}  // namespace regraft::impl::runtime
