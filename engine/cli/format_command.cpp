#include <iostream>

#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"
#include "syntax/diff.hpp"
#include "syntax/formatter.hpp"

namespace regraft::impl::cli {
namespace {

bool format_file(const std::string& path, bool check) {
  if (path.ends_with(".graph") || path.ends_with(".cases")) {
    throw Error({.message = "fmt is for rule and dialect files",
                 .hint = "'regraft rewrite GRAPH' prints a graph in its canonical form",
                 .file = path});
  }
  Sources sources;
  const Where text = read_input(sources, path);
  std::string formatted;
  try {
    formatted = format_rules(text);
  } catch (const Fault& fault) {
    throw Error(sources.diagnose(fault));
  }
  if (formatted == text && (check || path != "-")) return true;
  if (!check) {
    write_file(path, sources.saved_like(text, formatted));
    if (path != "-") print_out(concat("formatted ", printable(path), "\n"));
    return true;
  }
  const bool ended = text.ends_with('\n');
  print_out(painted_diff(unified_diff(std::string(text) + (ended ? "" : "\n"), formatted, path,
                                      path + " (formatted)")));
  std::cerr << render({.message = ended ? "the file is not formatted"
                                        : "the file does not end in a newline",
                       .file = path})
            << '\n';
  return false;
}

}  // namespace

bool format_command(const FormatArguments& arguments) {
  bool passed = true;
  for (const auto& path : find_files(arguments.paths, {".rules", ".ops"})) {
    try {
      passed = format_file(path, arguments.check) && passed;
    } catch (const Error& error) {
      std::cerr << error.what() << '\n';
      passed = false;
    }
  }
  return passed;
}

}  // namespace regraft::impl::cli
