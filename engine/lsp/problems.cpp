#include "lsp/problems.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "syntax/graph_reader.hpp"

namespace regraft::impl::lsp {
namespace {

std::string with_hint(const std::string& message, const std::string& hint) {
  return hint.empty() ? message : concat(message, "\nhint: ", hint);
}

Problem from_elsewhere(const Diagnostic& diagnostic, const Document* file,
                       const Snapshot& snapshot) {
  const auto entrance = snapshot.entrances.find(file);
  const std::string name = fs::path(diagnostic.file).filename();
  const std::string line = diagnostic.line == 0 ? "" : concat(":", diagnostic.line);
  return {entrance == snapshot.entrances.end() ? snapshot.document->subject({}) : entrance->second,
          diagnostic.severity,
          concat(name.empty() ? "" : concat("in ", name, line, ": "),
                 with_hint(diagnostic.message, diagnostic.hint)),
          {file, file == nullptr ? Where() : file->subject(diagnostic)}};
}

}  // namespace

std::vector<Diagnostic> ProblemFinder::check(const Snapshot& snapshot) try {
  const Document& document = *snapshot.document;
  const LoadRequest request = snapshot.request();
  if (document.is_graph()) {
    Sources sources;
    read_module(sources, sources.add(document.path(), std::string(document.text())),
                load_rules(request)->dialects);
    return {};
  }
  if (!checker_ || dialects_ != snapshot.dialects || options_ != request.options) {
    checker_ = make_checker(request);
    dialects_ = snapshot.dialects;
    options_ = request.options;
  }
  return checker_(request);
} catch (const Error& error) {
  return error.diagnostics();
} catch (const std::exception& error) {
  return {{.message = error.what()}};
}

std::vector<Problem> ProblemFinder::find(const Snapshot& snapshot) {
  const Document& document = *snapshot.document;
  std::vector<Problem> problems;
  // The loader's word counts for the first syntax error, whose statement may reach this far.
  const std::vector<Fault>& faults = document.outline().faults;
  const char* checked = document.text().data();
  for (const Diagnostic& diagnostic : check(snapshot)) {
    const Document* file = snapshot.find(diagnostic.file);
    if (file == &document) {
      problems.push_back({document.subject(diagnostic), diagnostic.severity,
                          with_hint(diagnostic.message, diagnostic.hint)});
      checked = std::max(checked, problems.back().where.data());
    } else if (diagnostic.severity == Severity::error) {
      problems.push_back(from_elsewhere(diagnostic, file, snapshot));
    }
  }
  for (std::size_t i = 1; i < faults.size(); ++i) {
    if (document.statement_at(faults[i].where.begin()) > document.statement_at(checked))
      problems.push_back(
          {faults[i].where, Severity::error, with_hint(faults[i].what(), faults[i].hint)});
  }
  return problems;
}

}  // namespace regraft::impl::lsp
