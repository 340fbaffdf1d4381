#include <iostream>

#include "cli/commands.hpp"
#include "cli/host.hpp"
#include "cli/system.hpp"
#include "cli/terminal.hpp"
#include "ir/text.hpp"
#include "tools/junit.hpp"
#include "tools/suite.hpp"

namespace regraft::impl::cli {
namespace {

class TestRun {
 public:
  explicit TestRun(const TestArguments& arguments) : arguments_(arguments) {}

  bool run() && {
    for (const auto& path : find_files(arguments_.paths, {".cases"})) {
      results_.push_back({path, {}});
      try {
        run_file(path);
      } catch (const Error& error) {
        record("(the file)", 0, {.faults = {error.what()}});
      }
    }
    progress_.clear();
    for (const std::string& warning : suite_.warnings()) std::cerr << warning << '\n';
    if (passed_ + failed_ + updated_ == 0)
      throw Error(
          {.message = concat("no case has '", arguments_.filter, "' in its name or its file's")});
    if (arguments_.coverage) print_coverage();
    const std::string summary =
        concat(passed_, " passed", updated_ == 0 ? "" : concat(", ", updated_, " updated"),
               failed_ == 0 ? "" : concat(", ", failed_, " failed"));
    print_out(painted(summary, failed_ == 0 ? Colour::green : Colour::red) + "\n");
    if (!arguments_.junit.empty()) write_file(arguments_.junit, junit_xml(results_));
    return failed_ == 0;
  }

 private:
  void run_file(const std::filesystem::path& path) {
    CaseFile file(path);
    for (const Case& given : file.cases()) {
      if (title(given.name).find(arguments_.filter) == std::string::npos) continue;
      progress_.tick(concat("case ", passed_ + failed_ + updated_ + 1));
      StepTimer clock;
      const Verdict verdict = suite_.run(file, given);
      if (arguments_.update && verdict.update) file.expect(given, *verdict.update);
      record(given.name, clock.lap(), verdict);
    }
    for (auto& [changed, bytes] : file.updates()) write_file(changed, std::move(bytes));
  }

  std::string title(std::string_view name) const {
    return printable(concat(results_.back().name, ": ", name));
  }

  void record(std::string_view name, double seconds, const Verdict& verdict) {
    const bool updated = arguments_.update && verdict.update;
    const std::string faults =
        updated || verdict.faults.empty() ? "" : join(verdict.faults, "\n") + "\n";
    results_.back().results.push_back(
        {std::string(name), seconds, faults.empty() ? "" : faults + verdict.diff});
    ++(updated ? updated_ : faults.empty() ? passed_ : failed_);
    if (verdict.faults.empty()) return;
    progress_.clear();
    print_out(concat(updated ? painted("UPDATED", Colour::yellow) : painted("FAILED", Colour::red),
                     " ", title(name), "\n", faults, painted_diff(verdict.diff), "\n"));
  }

  void print_coverage() const {
    const auto print = [this](std::string_view what, std::string_view none, auto member) {
      std::string list;
      for (const auto& [file, gaps] : suite_.gaps()) {
        if (!(gaps.*member).empty())
          list += concat("  ", printable(file), ": ", join(gaps.*member), "\n");
      }
      print_out(list.empty() ? concat(none, "\n") : concat(what, "\n", list));
    };
    print("No case fires these rules:", "Every rule fires in some case.", &Suite::Gaps::unfired);
    print("No case says 'never' of these:", "Every rule has a case where it must not fire.",
          &Suite::Gaps::unopposed);
  }

  const TestArguments& arguments_;
  Host host_;
  Suite suite_{
      standard_folder(),
      {std::bind_front(&Host::read_model, &host_), std::bind_front(&Host::oracle, &host_)}};
  Progress progress_;
  std::vector<TestFile> results_;
  std::size_t passed_ = 0, failed_ = 0, updated_ = 0;
};

}  // namespace

bool test_command(const TestArguments& arguments) { return TestRun(arguments).run(); }

}  // namespace regraft::impl::cli
