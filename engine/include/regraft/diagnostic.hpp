// Messages about the input, as data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace regraft {

enum class Severity : std::uint8_t { error, warning, note };

struct Diagnostic {
  std::string message;
  std::string hint = {};
  Severity severity = Severity::error;
  /// Empty where the message is about no file.
  std::string file = {};
  /// Counted from 1, in characters. The line is 0 where the message is about the whole file.
  std::size_t line = 0, column = 0, length = 0;
  std::string line_text = {};
};

/// `file:line:column: error: message`, then the line, a caret and the hint.
std::string render(const Diagnostic& diagnostic);

/// Bad input. `what()` is the rendering of all its diagnostics.
class Error : public std::runtime_error {
 public:
  explicit Error(std::vector<Diagnostic> diagnostics);
  explicit Error(Diagnostic diagnostic) : Error(std::vector{std::move(diagnostic)}) {}
  const std::vector<Diagnostic>& diagnostics() const { return diagnostics_; }

 private:
  std::vector<Diagnostic> diagnostics_;
};

}  // namespace regraft
#pragma GCC visibility pop
