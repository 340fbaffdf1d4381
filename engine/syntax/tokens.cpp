#include "syntax/tokens.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "ir/text.hpp"
#include "syntax/slips.hpp"

namespace regraft::impl {
namespace {

struct Unit {
  std::string_view name;
  std::int64_t bytes;
};

constexpr std::array kUnits = std::to_array<Unit>({
    {"B", 1},
    {"KiB", std::int64_t{1} << 10},
    {"MiB", std::int64_t{1} << 20},
    {"GiB", std::int64_t{1} << 30},
    {"TiB", std::int64_t{1} << 40},
    {"KB", 1'000},
    {"MB", 1'000'000},
    {"GB", 1'000'000'000},
    {"TB", 1'000'000'000'000},
});

std::string lowered(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

}  // namespace

Term read_number(Where token) {
  const char* begin = token.data();
  const char* end = begin + token.size();
  std::int64_t whole = 0;
  if (const auto [stop, error] = std::from_chars(begin, end, whole); stop == end) {
    if (error != std::errc()) throw Fault(token, "this integer does not fit in 64 bits");
    return whole;
  }
  double real = 0;
  const auto [stop, error] = std::from_chars(begin, end, real);
  if (error == std::errc::result_out_of_range) throw Fault(token, "this number is out of range");
  if (error == std::errc() && stop == end) return real;
  const auto* unit = std::ranges::find(kUnits, std::string_view(stop, end), &Unit::name);
  if (error != std::errc() || unit == kUnits.end()) {
    throw Fault(token, concat("'", token, "' is not a number"),
                "the units are " + join(kUnits, ", ", &Unit::name));
  }
  const double bytes = std::round(real * static_cast<double>(unit->bytes));
  if (!(std::fabs(bytes) < 0x1p63)) throw Fault(token, "this size does not fit in 64 bits");
  return static_cast<std::int64_t>(bytes);
}

Term read_size(std::string_view text) {
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  std::string number(text.substr(0, digits));
  std::erase(number, '_');
  const std::string typed = lowered(text.substr(digits));
  for (const Unit& unit : kUnits) {
    const std::string name = lowered(unit.name);
    if (name == typed || (!typed.empty() && name == typed + 'b'))
      return read_number(concat(number, unit.name));
  }
  // A bare 1.5 is no size: its unit was forgotten.
  const Term bare = read_number(number + typed);
  const bool whole = bare.is<double>() && bare.as<double>() == std::floor(bare.as<double>());
  return whole ? read_number(number + 'B') : bare;
}

std::string read_string(Where token) {
  std::string text;
  for (std::size_t i = 1; i < token.size(); ++i) {
    if (token[i] == '"') return text;
    if (token[i] != '\\') {
      text += token[i];
      continue;
    }
    const Where escape = token.substr(i++, 4);
    unsigned char code = 0;
    const char* end = escape.data() + escape.size();
    if (token[i] == '"' || token[i] == '\\') {
      text += token[i];
    } else if (token[i] == 'n' || token[i] == 't') {
      text += token[i] == 'n' ? '\n' : '\t';
    } else if (token[i] == 'x' && escape.size() == 4 &&
               std::from_chars(&escape[2], end, code, 16).ptr == end && code < 0x80) {
      text += static_cast<char>(code);
      i += 2;
    } else {
      throw Fault(escape.substr(0, 1), "unknown escape",
                  R"(the escapes are \", \\, \n, \t and \x00 to \x7f)");
    }
  }
  throw Fault(token, "this string has no closing quote");
}

Fault expected(std::string_view what, Where text, const char* position) {
  return diagnose_slip(what, text, position);
}

Fault too_deep(Where where) {
  return {where, concat("this is nested more than ", kDeepestNesting, " deep")};
}

}  // namespace regraft::impl
