#include "lsp/answers.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/text.hpp"
#include "lsp/colours.hpp"
#include "lsp/completion.hpp"
#include "lsp/lookup.hpp"
#include "syntax/formatter.hpp"

namespace regraft::impl::lsp {
namespace {

Json to_json(Position position) {
  return {{"line", position.line}, {"character", position.character}};
}

Json to_json(Range range) { return {{"start", to_json(range.start)}, {"end", to_json(range.end)}}; }

Json to_json(const Location& location) {
  return {{"uri", location.document->uri()},
          {"range", to_json(location.document->range(location.where))}};
}

/// The fence is longer than any in the code, so a user's text is never read as Markdown.
Json to_json(const Help& help, bool markdown, std::string_view language = "regraft") {
  std::string fence = "```";
  while (help.code.find(fence) != std::string::npos) fence += fence;
  const std::string_view code = trimmed(help.code);
  const std::string value =
      markdown && !code.empty() ? concat(fence, language, "\n", code, "\n", fence) : concat(code);
  return {{"kind", markdown ? "markdown" : "plaintext"},
          {"value", concat(value, value.empty() || help.prose.empty() ? "" : "\n\n", help.prose)}};
}

Cursor cursor_of(const Request& request) {
  const Document& document = *request.snapshot.document;
  const Json& position = request.parameters.at("position");
  return {document, document.place({position.at("line").get<std::size_t>(),
                                    position.at("character").get<std::size_t>()})};
}

/// From its keyword to its name.
Where head_of(const Statement& statement) {
  const std::vector<Where> names = statement.names();
  return {statement.text.begin(), names.empty() ? statement.keyword().end() : names[0].end()};
}

Help help_for_rule(const Statement& rule, const Request& request) {
  if (request.snapshot.settings.graph.empty())
    return {"", "To see how often this rule fires, choose a graph with the setting `graph`."};
  if (request.trial == nullptr) return {"", "The graph is still being rewritten."};
  const Finding& finding = request.trial->of(rule);
  return {concat(finding.title, "\n\n", finding.detail)};
}

Json hover(const Request& request) {
  const Cursor cursor = cursor_of(request);
  const bool markdown = request.abilities.markdown_in_hovers;
  if (const Statement* rule = cursor.statement; rule != nullptr && rule->is_rule()) {
    if (const Where head = head_of(*rule); cursor.place <= head.data() + head.size()) {
      return {{"contents", to_json(help_for_rule(*rule, request), markdown, "text")},
              {"range", to_json(cursor.document.range(head))}};
    }
  }
  const Meaning meaning = look_up(cursor, request.files, request.snapshot);
  if (!meaning.help) return nullptr;
  return {{"contents", to_json(*meaning.help, markdown)},
          {"range", to_json(cursor.document.range(meaning.name))}};
}

Json definition(const Request& request) {
  const Location found = look_up(cursor_of(request), request.files, request.snapshot).definition;
  return found.document == nullptr ? Json() : Json::array({to_json(found)});
}

Json completion(const Request& request) {
  const Cursor cursor = cursor_of(request);
  const Completion found = complete(cursor, request.files, request.snapshot);
  const Json range = to_json(cursor.document.range(found.typed));
  // Editors differ on whether a dot ends a word, but agree on where a plain name starts.
  const bool plain = found.typed.find_first_of(".-") == Where::npos;
  Json items = Json::array();
  for (const Candidate& candidate : found.candidates) {
    Json item = Json::object();
    item["label"] = candidate.label;
    item["kind"] = static_cast<int>(candidate.kind);
    item["sortText"] = concat(1000 + items.size());
    if (!candidate.detail.empty()) item["detail"] = candidate.detail;
    if (candidate.help)
      item["documentation"] = to_json(*candidate.help, request.abilities.markdown_in_completions);
    if (!plain) item["textEdit"] = {{"range", range}, {"newText", candidate.label}};
    items.push_back(std::move(item));
  }
  return {{"isIncomplete", true}, {"items", std::move(items)}};
}

Json signature_help(const Request& request) {
  const Cursor cursor = cursor_of(request);
  const auto forms = signatures_at(cursor, Symbols(request.files, request.snapshot, cursor.place));
  if (forms.empty()) return nullptr;
  Json signatures = Json::array();
  for (const Signature& form : forms) {
    Json parameters = Json::array();
    for (const std::string& parameter : form.parameters)
      parameters.push_back({{"label", parameter}});
    signatures.push_back({{"label", form.label}, {"parameters", std::move(parameters)}});
  }
  return {{"signatures", std::move(signatures)}, {"activeParameter", forms[0].active}};
}

Json formatting(const Request& request) try {
  const Document& document = *request.snapshot.document;
  if (document.is_graph()) return nullptr;
  const std::string formatted = format_rules(document.text());
  if (formatted == document.text()) return Json::array();
  const Range all{{}, document.range(document.text()).end};
  return Json::array({{{"range", to_json(all)}, {"newText", document.saved_like(formatted)}}});
} catch (const Fault&) {  // the diagnostics show it
  return nullptr;
}

Json semantic_tokens(const Request& request) {
  return {{"data", colours_of(*request.snapshot.document)}};
}

Json document_symbols(const Request& request) {
  constexpr int kMethod = 6, kFunction = 12, kConstant = 14, kEvent = 24;
  static const std::map<Where, int> kinds{{"rule", kEvent},   {"ensure", kEvent},
                                          {"def", kFunction}, {"pattern", kFunction},
                                          {"op", kMethod},    {"option", kConstant}};
  const Document& document = *request.snapshot.document;
  Json symbols = Json::array();
  for (const Statement& statement : document.outline().statements) {
    const auto kind = kinds.find(statement.keyword());
    const std::vector<Where> names = statement.names();
    if (kind == kinds.end() || names.empty()) continue;
    symbols.push_back({{"name", names[0]},
                       {"kind", kind->second},
                       {"location", to_json(Location{&document, statement.text})}});
  }
  return symbols;
}

}  // namespace

Abilities::Abilities(const Json& capabilities) {
  const auto holds = [&capabilities](const char* pointer, const Json& wanted) {
    if (!capabilities.contains(Json::json_pointer(pointer))) return false;
    const Json& found = capabilities[Json::json_pointer(pointer)];
    return std::find(found.begin(), found.end(), wanted) != found.end();  // one value, or a list
  };
  markdown_in_hovers = holds("/textDocument/hover/contentFormat", "markdown");
  markdown_in_completions =
      holds("/textDocument/completion/completionItem/documentationFormat", "markdown");
  gives_configuration = holds("/workspace/configuration", true);
  refreshes_lenses = holds("/workspace/codeLens/refreshSupport", true);
}

Json capabilities() {
  Json all = Json::parse(R"json({
    "positionEncoding": "utf-16",
    "textDocumentSync": {"openClose": true, "change": 1, "save": true},
    "completionProvider": {"triggerCharacters": [".", "\"", "/"]},
    "signatureHelpProvider": {"triggerCharacters": ["(", ","]},
    "codeLensProvider": {"resolveProvider": false},
    "semanticTokensProvider": {"full": true, "legend": {"tokenModifiers": []}},
    "hoverProvider": true,
    "definitionProvider": true,
    "documentSymbolProvider": true,
    "documentFormattingProvider": true
  })json");
  all["semanticTokensProvider"]["legend"]["tokenTypes"] = kColours;
  return all;
}

Json diagnostics(const Document& document, std::span<const Problem> problems) {
  Json all = Json::array();
  for (const Problem& problem : problems) {
    Json item{{"range", to_json(document.range(problem.where))},
              {"severity", static_cast<int>(problem.severity) + 1},
              {"source", "regraft"},
              {"message", problem.message}};
    if (problem.origin.document != nullptr) {
      item["relatedInformation"].push_back(
          {{"location", to_json(problem.origin)}, {"message", "the mistake is here"}});
    }
    all.push_back(std::move(item));
  }
  return all;
}

Json code_lenses(const Document& document, const Trial& trial) {
  Json lenses = Json::array();
  for (const Statement& statement : document.outline().statements) {
    if (!statement.is_rule()) continue;
    lenses.push_back({{"range", to_json(document.range(head_of(statement)))},
                      {"command", {{"title", trial.of(statement).title}, {"command", ""}}}});
  }
  return lenses;
}

Answer find_answer(std::string_view method) {
  static const std::map<std::string_view, Answer> answers{
      {"textDocument/hover", hover},
      {"textDocument/definition", definition},
      {"textDocument/completion", completion},
      {"textDocument/signatureHelp", signature_help},
      {"textDocument/formatting", formatting},
      {"textDocument/documentSymbol", document_symbols},
      {"textDocument/semanticTokens/full", semantic_tokens}};
  const auto found = answers.find(method);
  return found == answers.end() ? nullptr : found->second;
}

}  // namespace regraft::impl::lsp
