// Hands a buffer that one collective is done with to the next, which spares the system's allocator
// mapping and clearing its pages again. A GPU's caching allocator does that by itself.
//
// The executor drops the spares before it computes anything, and so does a request that none fits.
// So they never raise the peak of memory, and a rule decides how long to hold one by where it puts
// the release.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace regraft::impl::runtime {

class SpareBuffers {
 public:
  void offer(const at::Tensor& finished) {
    if (!finished.is_cpu() || !finished.has_storage()) return;
    const auto same = [&](const c10::Storage& s) { return s.is_alias_of(finished.storage()); };
    if (std::ranges::none_of(spares_, same)) spares_.push_back(finished.storage());
  }
  void drop() { spares_.clear(); }

  at::Tensor take(const at::Tensor& like, at::IntArrayRef shape, at::ScalarType dtype) {
    const auto bytes =
        static_cast<std::size_t>(c10::multiply_integers(shape)) * c10::elementSize(dtype);
    const auto fits = [&](const c10::Storage& spare) {
      return like.is_cpu() && spare.nbytes() == bytes && spare.unique() && spare.resizable();
    };
    const auto found = std::ranges::find_if(spares_, fits);
    if (found == spares_.end()) {
      drop();
      return like.new_empty(shape, dtype);
    }
    at::Tensor buffer = like.new_empty({0}, dtype).set_(std::move(*found), 0, shape);
    spares_.erase(found);
    return buffer;
  }

 private:
  std::vector<c10::Storage> spares_;
};

}  // namespace regraft::impl::runtime
