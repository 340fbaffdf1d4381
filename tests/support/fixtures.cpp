#include "support/fixtures.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl::testing {
namespace {

namespace fs = std::filesystem;

struct TemporaryFolder {
  fs::path path = fs::temp_directory_path() / concat("regraft-test-", getpid());
  TemporaryFolder() { fs::create_directories(path); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

}  // namespace

fs::path standard_folder() {
  const char* folder = std::getenv("REGRAFT_RULES");
  if (folder == nullptr) throw std::runtime_error("set REGRAFT_RULES, or run the tests with ctest");
  return folder;
}

std::vector<fs::path> files_below(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::string graph_file(std::string_view body, std::string_view declarations) {
  return concat("regraft 1\n", declarations, "graph g {\n", body, "\n}\n");
}

std::shared_ptr<const RuleSet> load_files(
    const std::vector<std::pair<std::string, std::string>>& files, std::size_t given,
    const Options& options) {
  const TemporaryFolder folder;
  LoadRequest request{standard_folder(), {}, options};
  for (const auto& [name, text] : files) {
    std::ofstream(folder.path / name, std::ios::binary) << text;
    if (request.sets.size() < given) request.sets.push_back(folder.path / name);
  }
  return load_rules(request);
}

std::shared_ptr<const RuleSet> load(const std::string& rules, const Options& options) {
  return load_files({{"my.rules", rules}}, 1, options);
}

Module read(const std::string& text, const RuleSet* rules) {
  static const auto standard = load_rules({standard_folder()});
  Sources sources;
  return read_module(sources, sources.add("in.graph", text), (rules ? *rules : *standard).dialects);
}

Outcome rewritten(const std::string& rules, const std::string& graph, const Options& options) {
  const auto set = load(rules, options);
  Module module = read(graph, set.get());
  Outcome outcome;
  outcome.report = rewrite(module, *set);
  outcome.text = print(module);
  if (print(read(outcome.text, set.get())) != outcome.text) {
    throw std::logic_error("this does not read back to itself:\n" + outcome.text);
  }
  std::vector<std::string_view> operators;
  for (const NodeId node : module.graphs.back().nodes()) {
    const Operator& op = module.graphs.back().op(node);
    if (op.role != Role::call) continue;
    operators.push_back(std::string_view(op.name).substr(op.name.starts_with("aten.") ? 5 : 0));
  }
  outcome.operators = join(operators, " ");
  outcome.refusal = join(outcome.report.refusals, "\n", &Diagnostic::message);
  return outcome;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace regraft::impl::testing
