#include "lsp/variables.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "syntax/keywords.hpp"

namespace regraft::impl::lsp {
namespace {

using Form = ast::Expr::Form;
using keywords::among;

bool is_global(Where name, const Symbols& symbols) {
  using enum Symbol::Kind;
  return symbols.find(name, {option, constant, word}) != nullptr;
}

/// Visits a statement in the checker's order, which is not that of the text: a comprehension
/// binds before its item, and a condition after `=>` comes before the edits.
class Resolver {
 public:
  Resolver(Where sought, const Symbols& symbols) : sought_(sought), symbols_(symbols) {}

  std::optional<Where> resolve(const ast::Statement& statement) && {
    std::visit([this](const auto& syntax) { visit(syntax); }, statement);
    return found_;
  }

 private:
  void visit(const ast::Rule& rule) {
    match(rule.pattern);
    clauses(rule.clauses);
    edits(rule.actions);
  }

  void visit(const ast::Function& function) {
    for (const Where parameter : function.parameters) bind(parameter);
    clauses(function.bindings);
    read(function.body);
  }

  void visit(const ast::Pattern& pattern) {
    match(pattern.body);
    clauses(pattern.clauses);
    for (const Where parameter : pattern.parameters) look_up(parameter);
  }

  void visit(const ast::OperatorDeclaration& declaration) { visit(declaration.rule); }
  void visit(const ast::Description& description) { visit(description.rule); }

  void visit(const ast::TypeRule& rule) {
    for (const auto* part :
         {&rule.condition, &rule.type, &rule.strides, &rule.region, &rule.elements, &rule.axes,
          &rule.meaning, &rule.cost, &rule.scratch}) {
      if (*part) read(**part);
    }
  }

  void visit(const auto& /*other*/) {}

  void clauses(const std::vector<ast::Clause>& all) {
    for (const ast::Clause& clause : all) {
      read(clause.value);
      if (clause.form == ast::Clause::Form::let) match(clause.pattern);
      if (clause.form == ast::Clause::Form::each) match_items(clause.pattern);
      if (clause.form == ast::Clause::Form::offer) read(clause.pattern);
    }
  }

  void edits(const std::vector<ast::Action>& all) {
    const std::size_t outer = bound_.size();
    for (const ast::Action& edit : all) {
      const std::size_t before = bound_.size();
      if (edit.object) read(*edit.object);
      if (edit.subject)
        edit.verb == ast::Verb::each ? match_items(*edit.subject) : read(*edit.subject);
      edits(edit.body);
      edits(edit.otherwise);
      bound_.resize(before);
      if (!edit.name.empty() && edit.verb != ast::Verb::tag) bind(edit.name);
    }
    bound_.resize(outer);
  }

  void read(const ast::Expr& expr) {
    const std::size_t outer = bound_.size();
    const std::vector<ast::Expr>& parts = expr.children;
    if (expr.form == Form::name) {
      look_up(expr.where);
    } else if (expr.form == Form::test) {
      read(parts[0]);
      match(parts[1]);
    } else if (expr.form == Form::call && expr.where == "fold" && parts.size() == 2) {
      read(parts[0]);
      bind(parts[0].label);
      read(parts[1]);
    } else if (expr.form == Form::comprehension) {
      read(parts[2]);
      match_items(parts[1]);
      for (const ast::Expr& part : parts | std::views::drop(3)) read(part);
      read(parts[0]);
    } else {
      for (const ast::Expr& part : parts) read(part);
    }
    bound_.resize(outer);
  }

  void match(const ast::Expr& expr) {
    if (expr.form == Form::comprehension || expr.form == Form::test) return read(expr);
    const bool names = (expr.form == Form::name || expr.form == Form::named) && expr.where != "_";
    if (names && !look_up(expr.where) && !is_global(expr.where, symbols_)) bind(expr.where);
    for (const ast::Expr& part : expr.children) match(part);
  }

  /// A lone name after `for` is always a new variable.
  void match_items(const ast::Expr& expr) {
    expr.form == Form::name ? bind(expr.where) : match(expr);
  }

  void bind(Where name) {
    bound_.push_back(name);
    look_up(name);
  }

  bool look_up(Where name) {
    const auto binding = std::find(bound_.rbegin(), bound_.rend(), name);
    if (binding == bound_.rend()) return false;
    if (name.data() == sought_.data()) found_ = *binding;
    return true;
  }

  Where sought_;
  const Symbols& symbols_;
  std::vector<Where> bound_;
  std::optional<Where> found_;
};

}  // namespace

std::vector<Where> variables_of(const Statement& statement, const Symbols& symbols) {
  using namespace keywords;
  const std::vector<Lexeme>& tokens = statement.tokens;
  std::vector<Where> variables;
  if (!statement.is_rule() && !among(statement.keyword(), {"def", "pattern"})) return variables;
  std::set<Where> seen{"_", "true", "false", "none"};
  for (std::size_t i = 2; i < tokens.size(); ++i) {
    const Where name = tokens[i].text;
    const Where next = i + 1 < tokens.size() ? tokens[i + 1].text : "";
    const bool label = next == "=" && statement.is_rule() &&
                       among(tokens[i - 1].text, {"(", ","}) && tokens[i - 2].text != "fold";
    if (tokens[i].category != Lexeme::Class::word || next == "(" || label) continue;
    if (among(name, kModifiers) || among(name, kClauses) || among(name, kConnectives)) continue;
    if (seen.insert(name).second && !is_global(name, symbols)) variables.push_back(name);
  }
  return variables;
}

std::optional<Where> find_binding(Where name, const Statement& statement, const Symbols& symbols) {
  if (const auto syntax = statement.syntax()) return Resolver(name, symbols).resolve(*syntax);
  const std::vector<Where> variables = variables_of(statement, symbols);
  const auto first = std::ranges::find(variables, name);
  return first == variables.end() ? std::nullopt : std::optional(*first);
}

}  // namespace regraft::impl::lsp
