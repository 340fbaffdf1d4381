// A recording double for PyTorch's CUDA backend: devices, streams and events that only take notes.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "ir/text.hpp"

namespace regraft::impl::testing {

/// It is CUDA for as long as it lives.
class RecordingGpu final : public c10::impl::DeviceGuardImplInterface {
 public:
  RecordingGpu() : real_(registered().exchange(this)) { device_ = 0; }
  ~RecordingGpu() override { registered() = real_; }

  mutable std::vector<std::string> log;
  std::atomic<bool> events_reached = true;
  /// Stream 0 is the default one, and the pool's count from 1.
  std::string place() const { return concat("s", stream_, " of cuda:", int{device_}); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {type(), device_}; }
  c10::Device exchangeDevice(c10::Device d) const override {
    return {type(), std::exchange(device_, d.index())};
  }
  void setDevice(c10::Device d) const override { device_ = d.index(); }
  void uncheckedSetDevice(c10::Device d) const noexcept override { device_ = d.index(); }

  c10::Stream getStream(c10::Device d) const override {
    return c10::Stream(c10::Stream::UNSAFE, d, stream_);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device d, bool /*urgent*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, d, ++pooled_);
  }
  c10::Stream exchangeStream(c10::Stream s) const override {
    return c10::Stream(c10::Stream::UNSAFE, s.device(), std::exchange(stream_, s.id()));
  }
  /// It points at the stream's name.
  void* getStreamNativeHandle(const c10::Stream s) const override {
    handle_ = concat("s", s.id());
    return &handle_;
  }

  void record(void** event, const c10::Stream& s, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    *event = new std::string(concat("e", events_++));
    log.push_back(concat("record ", name(*event), " on s", s.id()));
  }
  void block(void* event, const c10::Stream& s) const override {
    log.push_back(concat("s", s.id(), " waits for ", name(event)));
  }
  void synchronizeEvent(void* event) const override {
    log.push_back("the host waits for " + name(event));
  }
  bool queryEvent(void* /*event*/) const override { return events_reached; }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<std::string*>(event);
  }

  static const std::string& name(void* handle) { return *static_cast<std::string*>(handle); }

 private:
  static std::atomic<const DeviceGuardImplInterface*>& registered() {
    return c10::impl::device_guard_impl_registry[static_cast<std::size_t>(c10::kCUDA)];
  }

  const DeviceGuardImplInterface* real_;
  static inline thread_local c10::DeviceIndex device_ = 0;
  mutable c10::StreamId stream_ = 0, pooled_ = 0;
  mutable int events_ = 0;
  mutable std::string handle_;
};

}  // namespace regraft::impl::testing
