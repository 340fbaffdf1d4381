#include "lsp/symbols.hpp"

#include <algorithm>
#include <array>
#include <ranges>

namespace regraft::impl::lsp {
namespace {

using Class = Symbol::Kind;

constexpr std::size_t kDeepestUse = 100;

std::optional<Class> kind_of(const Statement& statement) {
  using Entry = std::pair<std::string_view, Class>;
  static constexpr auto kKinds = std::to_array<Entry>({{"op", Class::op},
                                                       {"describe", Class::description},
                                                       {"type", Class::word},
                                                       {"literal", Class::word},
                                                       {"tag", Class::tag},
                                                       {"phases", Class::phase},
                                                       {"def", Class::function},
                                                       {"pattern", Class::pattern},
                                                       {"option", Class::option},
                                                       {"fields", Class::field}});
  const auto* entry = std::ranges::find(kKinds, statement.keyword(), &Entry::first);
  if (entry == kKinds.end()) return std::nullopt;
  const bool bare = statement.tokens.size() > 2 && statement.tokens[2].text == "=";
  return entry->second == Class::function && bare ? Class::constant : entry->second;
}

}  // namespace

Symbols::Symbols(Files& files, const Snapshot& snapshot, const char* place)
    : files_(files), standard_folder_(snapshot.standard_folder) {
  const Document& document = *snapshot.document;
  std::set<const Document*> seen;
  for (const DocumentPtr& file : snapshot.loaded | std::views::values) {
    if (!seen.insert(file.get()).second) continue;
    for (const Statement& statement : file->outline().statements)
      add(statement, *file, Reach::everywhere);
  }
  for (const fs::path& path : files.list(standard_folder_ / "dialects", ".ops")) {
    const DocumentPtr dialect = files.find(path);
    if (dialect == nullptr || dialect.get() == &document) continue;
    for (const Statement& statement : dialect->outline().statements)
      add(statement, *dialect, Reach::public_names);
  }
  // A rule sees all that its file declares, and a declaration only the earlier ones.
  const Statement* current = document.statement_at(place);
  used_.insert(&document);
  for (const Statement& statement : document.outline().statements) {
    if (statement.keyword() == "use") add_used(statement, document, 0);
    add(statement, document, Reach::all_names);
    if (&statement == current && !statement.is_rule()) break;
  }
}

void Symbols::add(const Statement& statement, const Document& document, Reach reach) {
  const std::optional<Class> kind = kind_of(statement);
  if (!kind || (*kind <= Class::phase) != (reach == Reach::everywhere)) return;
  for (const Where name : statement.names()) {
    if (reach != Reach::public_names || !name.starts_with('_'))
      all_.push_back({*kind, name, &statement, &document});
  }
}

void Symbols::add_used(const Statement& use, const Document& user, std::size_t depth) {
  for (const Where target : use.names()) {
    if (depth > kDeepestUse || (depth > 0 && target.starts_with("lib."))) return;
    const DocumentPtr file = files_.find(resolve_use(target, user.path(), standard_folder_));
    if (file == nullptr || !used_.insert(file.get()).second) return;
    for (const Statement& statement : file->outline().statements) {
      if (statement.keyword() == "use") add_used(statement, *file, depth + 1);
      add(statement, *file, Reach::public_names);
    }
  }
}

const Symbol* Symbols::find(Where name, std::initializer_list<Class> kinds) const {
  for (const Symbol& symbol : all_ | std::views::reverse) {
    if (symbol.name == name && std::ranges::count(kinds, symbol.kind) > 0) return &symbol;
  }
  return nullptr;
}

std::optional<Operator> Symbols::find_operator(Where name) const {
  const Symbol* declared = find(name, {Class::op});
  auto syntax = declared == nullptr ? std::nullopt : declared->statement->syntax();
  if (!syntax) return std::nullopt;
  Operator op = std::get<ast::OperatorDeclaration>(std::move(*syntax)).signature.op;
  for (const Symbol& symbol : all_) {
    if (symbol.kind != Class::description || symbol.name != name) continue;
    const auto description = symbol.statement->syntax();
    if (!description) continue;
    const Traits& more = std::get<ast::Description>(*description).traits;
    for (const TraitFlag& flag : trait_flags()) op.traits.*flag.member |= more.*flag.member;
    std::ranges::copy(more.effects, std::back_inserter(op.traits.effects));
    std::ranges::copy(more.reads, std::back_inserter(op.traits.reads));
  }
  return op;
}

}  // namespace regraft::impl::lsp
