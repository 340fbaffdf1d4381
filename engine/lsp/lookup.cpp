#include "lsp/lookup.hpp"

#include <algorithm>

#include "ir/text.hpp"
#include "lsp/variables.hpp"
#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using enum Symbol::Kind;
using keywords::among;

constexpr std::size_t kMostLines = 12;

std::string shortened(Where text) {
  const std::vector<Where> lines = split_lines(text);
  if (lines.size() <= kMostLines) return std::string(text);
  return concat(Where(text.begin(), lines[kMostLines].begin()), "  …");
}

/// What a description says of the operator's types, without the list of those that share it.
std::string type_rule_in(const Statement& statement) {
  const auto syntax = statement.syntax();
  const ast::TypeRule* rule = nullptr;
  if (const auto* own = syntax ? std::get_if<ast::OperatorDeclaration>(&*syntax) : nullptr)
    rule = &own->rule;
  if (const auto* later = syntax ? std::get_if<ast::Description>(&*syntax) : nullptr)
    rule = &later->rule;
  if (rule == nullptr) return {};
  return concat(rule->condition ? "\n  where " + shortened(rule->condition->text) : "",
                rule->type ? "\n  gives " + shortened(rule->type->text) : "");
}

Help operator_help(const Symbol& declared, const Symbols& symbols) {
  const std::optional<Operator> found = symbols.find_operator(declared.name);
  if (!found) return help_for(declared);
  Help help{concat(declared.statement->comment, "op ", to_string(*found))};
  for (const Symbol& symbol : symbols.all()) {
    if ((symbol.kind == op || symbol.kind == description) && symbol.name == declared.name)
      help.code += type_rule_in(*symbol.statement);
  }
  if (found->opaque()) help.prose = "It is opaque: it reads and changes every class of state.";
  return help;
}

std::string spelling(const Parameter& parameter) {
  return concat(to_string(parameter.kind), " ", parameter.name,
                parameter.fallback ? "=" + to_string(*parameter.fallback) : "");
}

/// The parts between the commas in the first brackets of "f(a, b=[1, 2]) = …".
Signature written_signature(Where text) {
  Signature signature;
  int depth = 0;
  const char* start = nullptr;
  for (const auto& [category, token] : lex(text)) {
    if (among(token, {"(", "["}) && depth++ == 0) start = token.data() + 1;
    const bool closes = among(token, {")", "]"}) && --depth == 0;
    if (start == nullptr || (!closes && (token != "," || depth != 1))) continue;
    if (const Where part = trimmed({start, token.begin()}); !part.empty())
      signature.parameters.emplace_back(part);
    start = token.data() + 1;
    if (!closes) continue;
    signature.label = Where(text.begin(), start);
    break;
  }
  return signature;
}

class Lookup {
 public:
  Lookup(const Cursor& cursor, Files& files, const Snapshot& snapshot)
      : cursor_(cursor),
        files_(files),
        snapshot_(snapshot),
        symbols_(files, snapshot, cursor.place),
        name_(cursor.word) {}

  Meaning meaning() && {
    const Where keyword = cursor_.keyword();
    if (among(keyword, {"use", "before", "after", "follows", "requires", "conflicts"}))
      return file();
    if (name_.starts_with('"')) return declared(name_.substr(1, name_.size() - 2), {tag});
    if (among(keyword, {"stage", "phases"})) return declared(name_, {phase});
    if (const Symbol* symbol = symbols_.find(name_, {op})) return of(*symbol);
    const Where whole = name_;
    if (!narrow_to_part() || (cursor_.next == "(" && name_ != whole)) return {};
    if (name_.data() != whole.data()) return declared(name_, {field});
    if (cursor_.before.empty() && cursor_.statement != nullptr) return keyword_meaning();
    if (cursor_.next == "(" && name_ == whole) return called();
    if (const auto call = cursor_.call(); call && call->at_argument && cursor_.next == "=") {
      if (Meaning label = argument_of(call->name); label.help) return label;
    }
    if (Meaning local = variable(); local.help) return local;
    if (Meaning global = declared(name_, {option, constant, word}); global.help) return global;
    if (Meaning built_in = keyword_meaning(); built_in.help) return built_in;
    return declared(name_, {tag, field});
  }

 private:
  /// Of `n.dim`, keeps the part at the cursor.
  bool narrow_to_part() {
    const auto at = static_cast<std::size_t>(cursor_.place - name_.data());
    name_ = name_.substr(0, name_.find('.', at));
    name_.remove_prefix(name_.rfind('.') + 1);
    return !name_.empty();
  }

  Meaning of(const Symbol& symbol) const {
    return {name_,
            symbol.kind == op ? operator_help(symbol, symbols_) : help_for(symbol),
            {symbol.document, symbol.name}};
  }

  Meaning declared(Where name, std::initializer_list<Symbol::Kind> kinds) const {
    const Symbol* symbol = symbols_.find(name, kinds);
    return symbol == nullptr ? Meaning() : of(*symbol);
  }

  Meaning file() const {
    const DocumentPtr used =
        files_.find(resolve_use(name_, cursor_.document.path(), snapshot_.standard_folder));
    if (used == nullptr) return {};
    return {name_, help_for(*used), {used.get(), used->text().substr(0, 0)}};
  }

  Meaning called() const {
    if (const Symbol* symbol = symbols_.find(name_, {function, pattern})) return of(*symbol);
    if (auto help = function_help(name_)) return {name_, std::move(help)};
    Meaning type = declared(name_, {word});
    return type.help ? type : keyword_meaning();
  }

  Meaning argument_of(Where op_name) const {
    const std::optional<Operator> found = symbols_.find_operator(op_name);
    if (!found) return {};
    const auto parameter = std::ranges::find(found->parameters, name_, &Parameter::name);
    if (parameter == found->parameters.end()) return {};
    const Symbol& symbol = *symbols_.find(op_name, {op});
    const auto place =
        std::ranges::find(symbol.statement->tokens | std::views::drop(2), name_, &Lexeme::text);
    return {name_,
            Help{concat(spelling(*parameter), "  # of ", op_name)},
            {symbol.document, place == symbol.statement->tokens.end() ? symbol.name : place->text}};
  }

  Meaning variable() const {
    if (cursor_.statement == nullptr) return {};
    const std::optional<Where> binding = find_binding(name_, *cursor_.statement, symbols_);
    if (!binding) return argument_of(described_operator(*cursor_.statement));
    return {name_,
            Help{std::string(trimmed(cursor_.document.line_at(binding->begin())))},
            {&cursor_.document, *binding}};
  }

  Meaning keyword_meaning() const {
    using namespace keywords;
    const bool in_dialect =
        cursor_.statement != nullptr &&
        among(cursor_.statement->keyword(), {"op", "describe", "type", "literal"});
    const bool is_trait = std::ranges::count(trait_flags(), name_, &TraitFlag::name) > 0 ||
                          among(name_, {"effect", "reads"});
    const bool known =
        in_dialect ? is_trait || among(name_, kDescriptions)
                   : among(name_, kModifiers) || among(name_, kClauses) || among(name_, kEdits);
    if (cursor_.before.empty() && among(name_, kStatements))
      return {name_, in_dialect ? keyword_help(name_, true) : statement_help(name_)};
    return {name_, known ? keyword_help(name_, in_dialect) : std::nullopt};
  }

  const Cursor& cursor_;
  Files& files_;
  const Snapshot& snapshot_;
  Symbols symbols_;
  Where name_;
};

}  // namespace

Meaning look_up(const Cursor& cursor, Files& files, const Snapshot& snapshot) {
  if (cursor.in_comment || cursor.word.empty()) return {};
  return Lookup(cursor, files, snapshot).meaning();
}

Help help_for(const Symbol& symbol) {
  return {concat(symbol.statement->comment, shortened(symbol.statement->text))};
}

Help help_for(const Document& file) {
  std::string comment;
  for (const Where line : split_lines(file.text())) {
    if (!line.starts_with('#')) break;
    comment += line;
  }
  return {comment.empty() ? "# " + file.path().filename().string() : shortened(trimmed(comment))};
}

Where described_operator(const Statement& statement) {
  const bool describes = among(statement.keyword(), {"op", "describe"});
  return describes && statement.tokens.size() > 1 ? statement.tokens[1].text : Where();
}

std::vector<Signature> signatures_at(const Cursor& cursor, const Symbols& symbols) {
  const std::optional<Cursor::Call> call = cursor.call();
  if (!call || cursor.in_comment) return {};
  std::vector<Signature> forms;
  if (const std::optional<Operator> found = symbols.find_operator(call->name)) {
    Signature& form =
        forms.emplace_back(to_string(*found), std::vector<std::string>(), call->position);
    for (const Parameter& parameter : found->parameters) {
      if (parameter.name == call->label) form.active = form.parameters.size();
      form.parameters.push_back(spelling(parameter));
    }
    return forms;
  }
  if (const Symbol* symbol = symbols.find(call->name, {function, pattern})) {
    forms.push_back(written_signature({symbol->name.begin(), symbol->statement->text.end()}));
  } else if (const std::optional<Help> help = function_help(call->name)) {
    for (const Where line : split_lines(help->code)) forms.push_back(written_signature(line));
  }
  for (Signature& form : forms) form.active = call->position;
  std::erase_if(forms, [](const Signature& form) {
    return form.label.empty() || (form.active > 0 && form.active >= form.parameters.size());
  });
  return forms;
}

}  // namespace regraft::impl::lsp
