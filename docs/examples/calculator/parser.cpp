#include "parser.hpp"

#include <cctype>
#include <charconv>
#include <map>
#include <utility>

namespace {

using regraft::Value;

class Parser {
 public:
  Parser(std::string file, const regraft::RuleSet& rules) : builder_(rules) {
    place_.file = std::move(file);
  }

  void statement(const std::string& line) {
    place_.line_text = line;
    ++place_.line;
    end_ = 0;
    advance();
    if (token_.empty()) return;
    const std::string name = token_;
    advance();
    if (name == "print") {
      builder_.add("calc.print", {sum()}, here());
    } else {
      expect("=");
      variables_.insert_or_assign(name, sum());
    }
    if (!token_.empty()) fail("expected the end of the line");
  }

  regraft::Graph finish() {
    builder_.output({});
    return builder_.finish();
  }

 private:
  Value sum() {
    Value left = product();
    while (token_ == "+" || token_ == "-") {
      const std::string op = token_ == "+" ? "calc.add" : "calc.sub";
      advance();
      left = builder_.call(op, {left, product()}, here());
    }
    return left;
  }

  Value product() {
    Value left = factor();
    while (accept("*")) left = builder_.call("calc.mul", {left, factor()}, here());
    return left;
  }

  Value factor() {
    if (accept("read")) return builder_.call("calc.read", {}, here());
    if (accept("(")) {
      const Value inner = sum();
      expect(")");
      return inner;
    }
    if (const auto found = variables_.find(token_); found != variables_.end()) {
      advance();
      return found->second;
    }
    std::uint32_t number = 0;
    const char* last = token_.data() + token_.size();
    const auto [end, error] = std::from_chars(token_.data(), last, number);
    if (error != std::errc() || end != last) fail("expected a number or a known name");
    advance();
    return builder_.call("calc.number", {number}, here());
  }

  void advance() {
    const std::string& text = place_.line_text;
    const auto is = [&](int (*test)(int)) {
      return end_ < text.size() && test(static_cast<unsigned char>(text[end_])) != 0;
    };
    while (is(std::isspace)) ++end_;
    const std::size_t start = end_;
    while (is(std::isalnum)) ++end_;
    if (end_ == start && end_ < text.size()) ++end_;
    token_ = text.substr(start, end_ - start);
    place_.column = start + 1;
    place_.length = token_.size();
  }

  bool accept(const std::string& wanted) {
    if (token_ != wanted) return false;
    advance();
    return true;
  }

  void expect(const std::string& wanted) {
    if (!accept(wanted)) fail("expected '" + wanted + "'");
  }

  [[noreturn]] void fail(const std::string& message) {
    place_.message = message;
    throw regraft::Error(place_);
  }

  regraft::NodeOptions here() const { return {.name = "r", .tags = {{"line", place_.line}}}; }

  regraft::Builder builder_;
  regraft::Diagnostic place_;
  std::string token_;
  std::size_t end_ = 0;
  std::map<std::string, Value> variables_;
};

}  // namespace

regraft::Graph parse(std::istream& source, const std::string& file, const regraft::RuleSet& rules) {
  Parser parser(file, rules);
  for (std::string line; std::getline(source, line);) parser.statement(line);
  return parser.finish();
}
