#include "proof/layout.hpp"

#include <algorithm>

namespace regraft::impl::proof {

Layout& Layout::add(const Digit& digit) {
  if (digit.size == kOne) return *this;
  if (!digits_.empty() && digits_.back().axis == digit.axis &&
      digits_.back().stride == digit.stride * digit.size) {
    digits_.back() = {digits_.back().size * digit.size, digit.stride, digit.axis};
  } else {
    digits_.push_back(digit);
  }
  return *this;
}

Layout Layout::from(const Digits& digits) {
  AxisSet moving = 0;
  for (const Digit& digit : digits) {
    if (digit.axis != kLocal && digit.stride != kNone && digit.size != kOne)
      moving |= only(digit.axis);
  }
  Layout layout;
  for (const Digit& digit : digits) {
    if (digit.axis == kLocal || (moving & only(digit.axis)) != 0) layout.add(digit);
  }
  return layout;
}

AxisSet Layout::axes() const {
  AxisSet all = 0;
  for (const Digit& digit : digits_) {
    if (digit.axis != kLocal) all |= only(digit.axis);
  }
  return all;
}

bool Layout::constant() const {
  return std::ranges::all_of(digits_, [](const Digit& digit) { return digit.stride == kNone; });
}

Layout Layout::along(Axis axis) const {
  Layout layout;
  for (const Digit& digit : digits_) {
    if (digit.axis == axis) layout.add({digit.size, digit.stride});
  }
  return layout;
}

Layout Layout::with(Axis axis, const Layout& other) const {
  Digits all;
  for (const Digit& digit : digits_) {
    if (digit.axis < axis) all.push_back(digit);
  }
  for (const Digit& digit : other.digits_) {
    if (digit.axis == kLocal) all.push_back({digit.size, digit.stride, axis});
  }
  for (const Digit& digit : digits_) {
    if (digit.axis > axis) all.push_back(digit);
  }
  return from(all);
}

std::optional<std::vector<Layout>> Layout::cut(const Shape& sizes) const {
  Digits rest = along(kLocal).digits_;
  auto next = rest.begin();
  std::vector<Layout> runs(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    for (Extent wanted = sizes[i]; wanted != kOne;) {
      if (next == rest.end() || wanted == kNone) return std::nullopt;
      if (const auto more = quotient(wanted, next->size)) {
        runs[i].add(*next++);
        wanted = *more;
      } else if (const auto left = quotient(next->size, wanted)) {
        runs[i].add({wanted, next->stride * *left});
        next->size = *left;
        wanted = kOne;
      } else {
        return std::nullopt;
      }
    }
  }
  if (next != rest.end()) return std::nullopt;
  return runs;
}

Layout Layout::joined(const std::vector<Layout>& runs) const {
  Layout local;
  for (const Layout& run : runs) {
    for (const Digit& digit : run.digits_) local.add(digit);
  }
  return with(kLocal, local);
}

}  // namespace regraft::impl::proof
