#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <utility>

#include "cli/commands.hpp"
#include "cli/job.hpp"
#include "cli/system.hpp"
#include "lsp/server.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl::cli {
namespace {

std::map<std::string, std::string> table_of(const std::vector<std::string>& assignments) {
  std::map<std::string, std::string> table;
  for (const std::string& each : assignments)
    table[each.substr(0, each.find('='))] = each.substr(each.find('=') + 1);
  return table;
}

/// Moves a standard stream out of the way of whatever else reads or prints, as a child may.
int reserve(int stream, int stand_in) {
  const int kept = fcntl(stream, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  if (kept < 0) throw Error({.message = "the editor must open standard input and output"});
  dup2(stand_in, stream);
  return kept;
}

/// Keeps the graph's text, and the Python process with its answers, from one edit to the next.
class ChosenGraph {
 public:
  lsp::Subject read(const lsp::Settings& chosen, const RuleSet& rules) {
    const std::pair version(chosen.graph, lsp::Stamp(chosen.graph));
    if (version != version_) {
      if (std::error_code missing; std::filesystem::is_other(chosen.graph, missing))
        throw Error({.message = "it is a pipe or a device", .file = chosen.graph});
      version_.reset();
      sources_ = {};
      text_ = read_input(sources_, chosen.graph);
      version_ = version;
    }
    if (std::exchange(host_has_failed_, false)) host_ = std::make_unique<Host>();
    lsp::Subject subject{read_module(sources_, text_, rules.dialects)};
    for (const auto& [symbol, size] : chosen.sizes)
      subject.settings.conditions.sizes[symbol] = std::stoll(size);
    Oracle& oracle = subject.settings.oracle = host_->oracle(rules.dialects);
    watch(oracle.types);
    watch(oracle.evaluate);
    return subject;
  }

 private:
  template <class Question>
  void watch(Question& question) {
    question = [this, ask = question](const auto&... arguments) {
      try {
        return ask(arguments...);
      } catch (const Error&) {
        host_has_failed_ = true;
        throw;
      }
    };
  }

  std::optional<std::pair<std::filesystem::path, lsp::Stamp>> version_;
  Sources sources_;
  Where text_;
  std::unique_ptr<Host> host_ = std::make_unique<Host>();
  bool host_has_failed_ = false;
};

}  // namespace

void lsp_command(const JobArguments& arguments) {
  std::signal(SIGPIPE, SIG_IGN);
  const lsp::Settings settings{arguments.graph, arguments.rules.sets,
                               table_of(arguments.rules.definitions), table_of(arguments.sizes)};
  ChosenGraph graph;
  lsp::serve({.input = reserve(STDIN_FILENO, open("/dev/null", O_RDONLY | O_CLOEXEC)),
              .output = reserve(STDOUT_FILENO, STDERR_FILENO),
              .version = REGRAFT_VERSION,
              .standard_folder = standard_folder(),
              .settings = settings.from(std::filesystem::current_path()),
              .read_graph = std::bind_front(&ChosenGraph::read, &graph)});
}

}  // namespace regraft::impl::cli
