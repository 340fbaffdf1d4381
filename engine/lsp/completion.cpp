#include "lsp/completion.hpp"

#include <algorithm>
#include <cctype>
#include <ranges>
#include <set>

#include "ir/text.hpp"
#include "lsp/lookup.hpp"
#include "lsp/variables.hpp"
#include "sema/builtin_table.hpp"
#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using namespace keywords;
using Shown = Candidate::Kind;
using Class = Symbol::Kind;

/// More would only keep the editor busy reading them.
constexpr std::size_t kMostCandidates = 400;

/// The language's own forms that look like calls, but are in no table of built-in functions.
constexpr auto kSpecialCalls = std::to_array<std::string_view>(
    {"call", "nest", "inline", "fold", "near", "param", "input", "constant", "return", "backward"});

bool contains(std::string_view label, std::string_view typed) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return typed.empty() || !std::ranges::search(label, typed, {}, lower, lower).empty();
}

class Completer {
 public:
  Completer(const Cursor& cursor, Files& files, const Snapshot& snapshot)
      : cursor_(cursor),
        files_(files),
        snapshot_(snapshot),
        symbols_(files, snapshot, cursor.place),
        result_{{cursor.word.begin(), cursor.place}} {}

  Completion complete() && {
    if (!cursor_.in_comment) choose();
    std::vector<Candidate>& all = result_.candidates;
    std::ranges::stable_partition(
        all, [this](const Candidate& each) { return each.label.starts_with(typed()); });
    if (all.size() > kMostCandidates) all.resize(kMostCandidates);
    return std::move(result_);
  }

 private:
  Where typed() const { return result_.typed; }

  void choose() {
    const Where keyword = cursor_.keyword();
    const Where previous = cursor_.previous();
    const bool in_list = cursor_.before.size() == 1 || previous == ",";
    if (cursor_.word.starts_with('"')) return in_string();
    if (cursor_.document.is_graph()) return add_operators();
    if (keyword == "use" && in_list) return add_sets(true);
    if (among(keyword, {"before", "after", "follows", "requires", "conflicts"}) && in_list)
      return add_sets(false);
    if (keyword == "stage" && previous == ",") return add_symbols(Class::phase, Shown::word);
    if (keyword == "stage" && in_list) return add_words(kStageNames);
    if (keyword == "option" && previous == ":")
      return add_words(std::array{"int", "bytes", "float", "bool", "str"});
    if (among(keyword, {"rule", "ensure"}) && !cursor_.has_passed(":"))
      return cursor_.before.size() > 1 ? add_keywords(kModifiers) : void();
    if (among(keyword, {"op", "describe"}) && !in_type_rule()) return in_signature();
    if (cursor_.before.size() == 1 && keyword != "then") return;  // a new name
    if (among(keyword, {"rule", "ensure", "def", "pattern", "option", "op", "describe"}))
      return in_expression();
    add_keywords(kStatements);
  }

  bool in_type_rule() const {
    return std::ranges::any_of(std::span(kDescriptions).subspan(1),
                               [this](Where clause) { return cursor_.has_passed(clause); });
  }

  void in_string() {
    if (typed().empty() || (typed().size() > 1 && typed().ends_with('"'))) return;
    result_.typed.remove_prefix(1);
    if (cursor_.keyword() != "use") {
      const auto call = cursor_.call();
      if (call && among(call->name, {"tagged", "tag_of"})) add_symbols(Class::tag, Shown::field);
      if (call && call->name == "has_trait") add_traits();
      if (typed().find('.') != Where::npos) add_operators();
      return;
    }
    const Where folders = typed().substr(0, typed().rfind('/') + 1);
    result_.typed.remove_prefix(folders.size());
    const fs::path folder = cursor_.document.path().parent_path() / folders;
    for (const char* extension : {".rules", ".ops"}) {
      for (const fs::path& file : files_.list(folder, extension)) {
        if (file != cursor_.document.path()) add({file.filename(), Shown::file});
      }
    }
    for (const fs::path& inner : files_.list(folder, "")) add({inner.filename(), Shown::folder});
  }

  void in_signature() {
    const bool in_list = cursor_.before.size() == 1 || among(cursor_.previous(), {",", "is"});
    if (cursor_.has_passed("is") && in_list) return add_traits();
    if (cursor_.keyword() == "describe" && in_list) return add_operators();
    if (among(cursor_.previous(), {"(", ",", "->"})) {
      add_words(Dialects().kind_names());
      add_symbols(Class::word, Shown::word);
    } else if (cursor_.before.size() > 1 && !cursor_.call()) {
      add_keywords(kDescriptions);
      add_keywords(kStatements);
    }
  }

  void in_expression() {
    if (const std::size_t dot = typed().rfind('.'); dot != Where::npos) {
      if (dot > 0) add_operators();
      if (!result_.candidates.empty()) return;
      result_.typed.remove_prefix(dot + 1);
      return add_symbols(Class::field, Shown::field);
    }
    add_labels();
    add_variables();
    add_symbols(Class::pattern, Shown::pattern);
    add_symbols(Class::option, Shown::constant);
    add_symbols(Class::constant, Shown::constant);
    add_symbols(Class::function, Shown::function);
    for (const std::string& name : builtin_names()) {
      if (std::isalpha(name[0]) != 0 && !among(name, kConnectives)) add_builtin(name);
    }
    for (const Where name : kSpecialCalls) add_builtin(name);
    add_symbols(Class::word, Shown::word);
    add_words(std::array{"true", "false"});
    if (among(cursor_.keyword(), {"op", "describe"})) add_keywords(kDescriptions);
    if (cursor_.has_passed("=>")) add_keywords(kEdits);
    add_keywords(kClauses);
    add_keywords(kConnectives);
    if (!cursor_.call()) add_keywords(kStatements);
    if (cursor_.statement->is_rule() && cursor_.has_passed("tag"))
      add_symbols(Class::tag, Shown::field);
    for (const Symbol& symbol : symbols_.all()) {
      if (symbol.kind == Class::op)
        add({std::string(symbol.name.substr(0, symbol.name.find('.'))), Shown::set, "a dialect"});
    }
    if (typed().size() > 1) add_operators();
  }

  bool wanted(const std::string& label, Shown kind) const {
    return contains(label, typed()) && !offered_.contains({label, kind});
  }

  void add(Candidate candidate) {
    if (!wanted(candidate.label, candidate.kind)) return;
    offered_.emplace(candidate.label, candidate.kind);
    result_.candidates.push_back(std::move(candidate));
  }

  void add_words(const auto& words) {
    for (const Where word : words) add({std::string(word), Shown::word});
  }

  void add_keywords(std::span<const Where> words) {
    for (const Where word : words) add({std::string(word), Shown::keyword});
  }

  void add_traits() {
    std::vector<Where> names{"effect", "reads"};
    std::ranges::transform(trait_flags(), std::back_inserter(names), &TraitFlag::name);
    for (const Where name : names)
      add({std::string(name), Shown::keyword, "", keyword_help(name, true)});
  }

  void add_builtin(Where name) {
    Candidate candidate{std::string(name), Shown::function};
    if (!wanted(candidate.label, candidate.kind)) return;
    candidate.help = function_help(name);
    if (candidate.help) candidate.detail = trimmed(split_lines(candidate.help->code)[0]);
    add(std::move(candidate));
  }

  void add_symbols(Class kind, Shown shown) {
    for (const Symbol& symbol : symbols_.all() | std::views::reverse) {
      if (symbol.kind != kind) continue;
      const bool plain = kind == Class::word || kind == Class::phase;
      add({std::string(symbol.name), shown, symbol.document->path().filename(),
           plain ? std::nullopt : std::optional(help_for(symbol))});
    }
  }

  void add_sets(bool with_libraries) {
    const auto add_folder = [this](const fs::path& folder, Where prefix) {
      for (const fs::path& path : files_.list(folder, ".rules")) {
        Candidate set{concat(prefix, path.stem().string()), Shown::set};
        const DocumentPtr file = wanted(set.label, set.kind) ? files_.find(path) : nullptr;
        if (file == nullptr || file.get() == &cursor_.document) continue;
        set.help = help_for(*file);
        add(std::move(set));
      }
    };
    add_folder(snapshot_.standard_folder, "");
    if (with_libraries) return add_folder(snapshot_.standard_folder / "lib", "lib.");
    for (const std::string& set : snapshot_.settings.sets) {
      if (set != cursor_.document.path()) add({fs::path(set).stem(), Shown::set});
    }
  }

  /// The arguments of the open call that have not been given yet.
  void add_labels() {
    const auto call = cursor_.call();
    const auto op = call && call->at_argument ? symbols_.find_operator(call->name) : std::nullopt;
    if (!op) return;
    const std::size_t positional = call->position - std::min(call->position, call->labels.size());
    for (const Parameter& parameter : op->parameters | std::views::drop(positional)) {
      if (!among(parameter.name, call->labels))
        add({parameter.name + "=", Shown::argument, to_string(parameter.kind)});
    }
  }

  void add_variables() {
    for (const Where name : variables_of(*cursor_.statement, symbols_)) {
      if (name.data() != cursor_.word.data()) add({std::string(name), Shown::variable});
    }
    if (const auto op = symbols_.find_operator(described_operator(*cursor_.statement))) {
      for (const Parameter& parameter : op->parameters)
        add({parameter.name, Shown::variable, to_string(parameter.kind)});
    }
  }

  /// The more a dialect says of an operator, the commoner it is, so those come first.
  void add_operators() {
    const Where dialect = typed().substr(0, typed().find('.') + 1);
    std::map<Where, int> descriptions;
    std::vector<const Symbol*> found;
    for (const Symbol& symbol : symbols_.all()) {
      if (!symbol.name.starts_with(dialect) ||
          !contains(symbol.name, typed().substr(dialect.size())))
        continue;
      if (symbol.kind == Class::description) ++descriptions[symbol.name];
      if (symbol.kind == Class::op) found.push_back(&symbol);
    }
    std::vector<std::tuple<bool, int, Where, const Statement*>> ranked;
    ranked.reserve(found.size());
    for (const Symbol* op : found)
      ranked.emplace_back(!op->name.starts_with(typed()), -descriptions[op->name], op->name,
                          op->statement);
    std::ranges::sort(ranked);
    for (const auto& [remote, rarity, name, statement] :
         ranked | std::views::take(kMostCandidates)) {
      const Where signature(name.end(), statement->text.end());
      if (offered_.emplace(name, Shown::op).second)
        result_.candidates.push_back(
            {std::string(name), Shown::op, std::string(signature.substr(0, signature.find('\n')))});
    }
  }

  const Cursor& cursor_;
  Files& files_;
  const Snapshot& snapshot_;
  Symbols symbols_;
  Completion result_;
  std::set<std::pair<std::string, Shown>> offered_;
};

}  // namespace

Completion complete(const Cursor& cursor, Files& files, const Snapshot& snapshot) {
  return Completer(cursor, files, snapshot).complete();
}

}  // namespace regraft::impl::lsp
