#include "planning/offers.hpp"

#include <algorithm>
#include <cmath>

#include "ir/kinds.hpp"
#include "planning/memory_model.hpp"

namespace regraft::impl {
namespace {

/// From a second for a petabyte to one for a kilobyte.
constexpr double kLowestPrice = 1e-15;
constexpr double kClassesPerDoubling = 4;
constexpr double kClasses = 160;

std::optional<double> amount(const Call& call, std::size_t argument) {
  Term given = known_size(call.graph(), call[argument]);
  if (given.is<Size>() && call.context().memory_model != nullptr) {
    const auto number = call.context().memory_model->cost_model().number(given);
    given = number ? Term(*number) : Unknown();
  }
  if (given.is<Unknown>() || given.is<Size>()) return std::nullopt;
  const Term real = normalized({{"float"}}, given);
  if (real.is<double>() && real.as<double>() >= 0 && std::isfinite(real.as<double>()))
    return real.as<double>();
  throw Misuse("a finite number that is not negative", given, call.graph());
}

Term price_class(const Call& call) {
  const auto bytes = amount(call, 0);
  const auto seconds = amount(call, 1);
  if (!bytes || !seconds) return 0.0;
  const double price = std::max(*seconds / std::max(*bytes, 1.0), kLowestPrice);
  return std::min(std::round(kClassesPerDoubling * std::log2(price / kLowestPrice)), kClasses - 1);
}

}  // namespace

const Builtin& price_builtin() {
  static constexpr Builtin kPrice{
      "offer", {sort::kNumeric, sort::kNumeric}, sort::kNumber, price_class, true};
  return kPrice;
}

double threshold(double price_class, std::size_t index, std::size_t count) {
  return (price_class + (static_cast<double>(index + 1) / static_cast<double>(count + 1))) /
         kClasses;
}

}  // namespace regraft::impl
