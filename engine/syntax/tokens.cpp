#include "syntax/tokens.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "ir/text.hpp"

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

bool is_word_byte(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return std::isalnum(code) != 0 || byte == '_' || code >= 0x80;
}

/// A hint for what people write because another language has it.
std::string habit(std::string_view wanted, Where rest) {
  if (rest.starts_with('\'')) return "a string stands in double quotes";
  if (rest.starts_with("//")) return "a comment starts with #";
  if (rest.starts_with('%') && (wanted == "an argument" || wanted == "a pattern"))
    return "a rule's variables have no %";
  if (rest.starts_with(".ops") || rest.starts_with(".rules"))
    return "a path stands in double quotes";
  if (wanted == "'else'") return "a rule's condition follows 'where'";
  if (wanted.starts_with("'(' and the operator"))
    return "only an operator's name has a dot; write shape(x) for x.shape";
  return {};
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
  const Where rest = text.substr(static_cast<std::size_t>(position - text.data()));
  if (rest.empty()) {
    const std::size_t last = text.find_last_not_of(" \t\n") + 1;
    return {text.substr(last, 0), concat("expected ", what, ", but nothing follows"),
            habit(what, rest)};
  }
  const auto length = std::ranges::find_if_not(rest, is_word_byte) - rest.begin();
  const Where found = rest.substr(0, static_cast<std::size_t>(std::max<std::ptrdiff_t>(length, 1)));
  if (std::iscntrl(static_cast<unsigned char>(rest[0])) != 0) {
    return {found, concat("expected ", what, ", found the control character ", int{rest[0]})};
  }
  return {found, concat("expected ", what, ", found '", found.size() > 60 ? "…" : found, "'"),
          habit(what, rest)};
}

Fault too_deep(Where where) {
  return {where, concat("this is nested more than ", kDeepestNesting, " deep")};
}

}  // namespace regraft::impl
