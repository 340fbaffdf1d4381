#include "tools/profile.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/text.hpp"
#include "planning/cost_model.hpp"

namespace regraft::impl {
namespace {

using Json = nlohmann::json;

Json parse(Where text) try {
  constexpr int kDeepest = 8;
  return Json::parse(text, [text](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepest) throw Fault(text.substr(0, 0), "a profile does not nest this deep");
    return true;
  });
} catch (const Json::parse_error& error) {
  const std::size_t at = std::min(std::max<std::size_t>(error.byte, 1) - 1, text.size());
  throw Fault(text.substr(at, 1), "a profile is JSON, and this is not");
} catch (const Json::out_of_range&) {
  throw Fault(text.substr(0, 0), "a number in this profile is too large");
}

class Reader {
 public:
  explicit Reader(Where text) : text_(text) {}

  Profile read() const {
    const Json file = parse(text_);
    if (!file.is_object() || !file.contains("regraft_profile"))
      fail("", "a profile is an object with \"regraft_profile\": 1");
    Profile profile;
    for (const auto& [key, value] : file.items()) {
      if (key == "regraft_profile") {
        if (value != 1) fail(key, "this regraft reads profiles of format 1 only");
      } else if (key == "hardware") {
        for (const auto& [name, figure] : entries(key, value)) {
          number(name, figure);
          profile.hardware[name] = figure.dump();
        }
      } else if (key == "operators") {
        for (const auto& [name, figure] : entries(key, value))
          profile.operators[without_device_indices(name)] = number(name, figure);
      } else if (key == "outside_seconds") {
        profile.outside_seconds = number(key, value);
      } else {
        fail(key, "a profile has only regraft_profile, hardware, operators and outside_seconds");
      }
    }
    return profile;
  }

 private:
  Json::object_t entries(const std::string& key, const Json& value) const {
    if (!value.is_object()) fail(key, "this must be an object of names and numbers");
    return value.get<Json::object_t>();
  }

  double number(const std::string& key, const Json& value) const {
    constexpr double kLargest = 1e18;
    if (!value.is_number() || value < 0 || value >= kLargest)
      fail(key, "this must be a number from 0 to 1e18");
    return value.get<double>();
  }

  [[noreturn]] void fail(const std::string& key, const std::string& message) const {
    const std::string quoted = Json(key).dump();
    const std::size_t at = key.empty() ? Where::npos : text_.find(quoted);
    throw Fault(at == Where::npos ? text_.substr(0, 0) : text_.substr(at, quoted.size()), message);
  }

  Where text_;
};

}  // namespace

Profile read_profile(const Sources& sources, Where text) try {
  return Reader(text).read();
} catch (const Fault& fault) {
  throw Error(sources.diagnose(fault));
}

}  // namespace regraft::impl
