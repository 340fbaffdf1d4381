// Loads rule and dialect files, following `use`. A file's declarations are processed in order and
// its rules afterwards, so a rule may come before the operators that it names.
#include "rewrite/rule_set.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/text.hpp"
#include "rewrite/ordering.hpp"
#include "rewrite/rule_checker.hpp"
#include "sema/definitions.hpp"
#include "sema/shadowing.hpp"
#include "syntax/tokens.hpp"

namespace regraft::impl {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDeepestUse = 100;
constexpr std::size_t kMostDiagnostics = 50;

std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

fs::path identity(const fs::path& path) {
  std::error_code unresolved;
  const fs::path resolved = fs::weakly_canonical(path, unresolved);
  return unresolved ? path : resolved;
}

bool lies_in(const fs::path& file, const fs::path& folder) {
  const fs::path home = identity(folder);
  return !folder.empty() &&
         (file.parent_path() == home || file.parent_path().parent_path() == home);
}

void add_traits(Traits& traits, const Traits& more) {
  for (const TraitFlag& flag : trait_flags()) traits.*flag.member |= more.*flag.member;
  traits.effects.insert(traits.effects.end(), more.effects.begin(), more.effects.end());
  traits.reads.insert(traits.reads.end(), more.reads.begin(), more.reads.end());
}

/// A file that has been loaded.
struct Unit {
  bool standard = false;
  /// What it defines; that and what it uses; and all that with what every file sees.
  Scope own, exports;
  Scope scope;
  /// Its rules, with those of the files that it uses spliced in.
  SetPlan plan;
};

/// A file describes an operator of dialects that other loads share.
struct SharedOperator {};

class Loader {
 public:
  explicit Loader(const LoadRequest& request) : request_(request) {}

  /// Goes on where another has loaded the standard dialects. The result lacks their formulas and
  /// their texts, so it serves only for its diagnostics.
  Loader(const LoadRequest& request, const Loader& base)
      : request_(request),
        diagnostics_(base.diagnostics_),
        units_(base.units_),
        prelude_(base.prelude_),
        tags_(base.tags_),
        phases_(base.phases_),
        relations_(base.relations_) {
    result_->dialects = std::make_shared<Dialects>(base.result_->dialects);
    result_->options = base.result_->options;
    result_->warnings = base.result_->warnings;
  }

  std::shared_ptr<const RuleSet> load() && {
    if (request_.standard_dialects && units_.empty()) load_standard_dialects();
    for (const auto& [name, function] : request_.natives)
      natives_.functions[name] = &result_->functions.emplace_back(function);
    std::vector<SetPlan> plans;
    std::set<const Unit*> given;
    for (const std::string& set : request_.sets) {
      const Unit& unit = load_file(find_set(set), {});
      if (given.insert(&unit).second) plans.push_back(unit.plan);
    }
    if (diagnostics_.empty()) {
      check_given_options();
      for (const Fault& fault : tags_.misspellings()) warn(fault);
    }
    warn_of_unused_texts();
    attempt([&] { result_->passes = order_passes(plans, phases_); });
    for (const Fault& fault : check_relations(relations_))
      diagnostics_.push_back(result_->sources.diagnose(fault));
    for (const Pass& pass : result_->passes) {
      for (const Fault& fault : find_hidden_rules(pass.rules())) warn(fault);
    }
    if (!diagnostics_.empty()) {
      diagnostics_.insert(diagnostics_.end(), result_->warnings.begin(), result_->warnings.end());
      throw Error(std::move(diagnostics_));
    }
    return std::move(result_);
  }

  void load_standard_dialects() {
    const auto files = files_in(request_.standard_folder / "dialects", ".ops");
    if (files.empty()) {
      throw Error({.message = concat("the standard dialects are not in ",
                                     request_.standard_folder.string()),
                   .hint = "set REGRAFT_RULES to the folder that holds the standard rule sets; "
                           "a host of the library names it as standard_folder"});
    }
    loading_dialects_ = true;
    Scope all;
    for (const fs::path& file : files) all.import(load_file(file, {}).own);
    prelude_ = std::move(all);
    result_->dialect_functions.insert(prelude_.functions.begin(), prelude_.functions.end());
    const auto formula = [this](std::string_view name, std::size_t arity) -> const Function* {
      const auto found = prelude_.functions.find(name);
      const bool usable = found != prelude_.functions.end() && found->second->arity == arity &&
                          !found->second->builds;
      return usable ? found->second : nullptr;
    };
    result_->formulas.default_cost = formula("default_cost", 2);
    result_->formulas.resident_bytes = formula("resident_bytes", 1);
    result_->formulas.planned = formula("planned", 1);
    loading_dialects_ = false;
  }

 private:
  fs::path find_set(const std::string& set, Where where = {}) const {
    if (is_path(set) || request_.texts.contains(set)) return set;
    fs::path path = request_.standard_folder / (set + ".rules");
    if (std::error_code missing; fs::exists(path, missing)) {
      if (request_.standard_dialects) return path;
      fail({where, concat("the standard set '", set, "' needs the standard dialects")});
    }
    std::vector<std::string> names;
    for (const fs::path& file : files_in(request_.standard_folder, ".rules"))
      names.push_back(file.stem());
    std::string hint = suggest(set, names);
    if (std::error_code missing; fs::exists(set + ".rules", missing))
      hint = concat("for the file here, write ", set, ".rules");
    if (hint.empty())
      hint = concat("the standard sets are ", join(names), "; a path needs a dot or a slash");
    fail({where, concat("there is no standard rule set '", set, "'"), hint});
  }

  fs::path library_folder() const { return request_.standard_folder / "lib"; }

  fs::path find_library(Where target) const {
    std::vector<std::string> names;
    for (const fs::path& file : files_in(library_folder(), ".rules")) {
      if (names.emplace_back(concat("lib.", file.stem().string())) == target) return file;
    }
    fail({target, concat("there is no library '", target, "'"),
          concat("the libraries are ", join(names), "; a path stands in double quotes")});
  }

  const Unit& load_file(const fs::path& path, Where from) {
    const fs::path key = identity(path);
    if (const auto open = std::ranges::find(open_, key); open != open_.end()) {
      const auto show = [](const fs::path& file) { return file.filename().string(); };
      fail({from, concat("these files use each other in a cycle: ",
                         join(std::span(open, open_.end()), " -> ", show), " -> ", show(key))});
    }
    if (const auto loaded = units_.find(key); loaded != units_.end()) return loaded->second;
    if (open_.size() >= kDeepestUse)
      fail({from, concat("'use' nests more than ", kDeepestUse, " deep")});
    const std::string* given = given_text(path);
    if (std::error_code missing; !given && !from.empty() && !fs::is_regular_file(path, missing)) {
      fail({from, concat("there is no file ", path.string())});
    }

    if (path.extension() == ".py" || path.extension() == ".graph" || path.extension() == ".cases") {
      fail({from, concat(path.string(), " is not a rule file"),
            path.extension() == ".py" ? "--import takes a module with operators" : ""});
    }

    open_.push_back(key);
    relations_.push_back({"provides", {}, path.stem()});
    Unit unit{.standard = loading_dialects_ || (!given && lies_in(key, request_.standard_folder)),
              .own = {},
              .exports = {},
              .scope = prelude_,
              .plan = {.name = path.stem()}};
    if (!unit.standard) unit.scope.import(natives_);
    const Where text = given ? result_->sources.add(path, *given) : result_->sources.read(path);
    ast::File file = parse(text, path.extension() == ".ops");
    if (file.empty()) warn({text.substr(0, 0), "this file holds no rule and no declaration"});
    std::map<const ast::Use*, const Unit*> used;
    for (ast::Statement& statement : file) {
      if (const auto* use = std::get_if<ast::Use>(&statement)) {
        used[use] = &load_used(*use, path, unit);
      } else {
        const auto declare = [&](auto& syntax) { declare_in(unit, syntax); };
        if (!attempt([&] { std::visit(declare, statement); })) note_broken(statement);
      }
    }
    add_rules(file, used, unit);
    open_.pop_back();
    return units_.emplace(key, std::move(unit)).first->second;
  }

  const std::string* given_text(const fs::path& path) const {
    for (const auto& [name, text] : request_.texts) {
      if (fs::path(name).lexically_normal() == path.lexically_normal()) return &text;
    }
    return nullptr;
  }

  ast::File parse(Where text, bool dialect) const try {
    return dialect ? ast::parse_dialect(text) : ast::parse_rules(text);
  } catch (const Fault& fault) {
    fail(fault);
  }

  const Unit& load_used(const ast::Use& use, const fs::path& user, Unit& unit) {
    // What a library defines is not passed on, so a new name in it hides none of a user's.
    if (!use.target.starts_with('"') && is_path(use.target)) {
      const Unit& library = load_file(find_library(use.target), use.target);
      unit.scope.import(library.exports);
      return library;
    }
    fs::path path;
    try {
      path = use.target.starts_with('"') ? user.parent_path() / read_string(use.target)
                                         : find_set(std::string(use.target), use.target);
    } catch (const Fault& fault) {
      fail(fault);
    }
    const Unit& used = load_file(path, use.target);
    unit.exports.import(used.exports);
    unit.scope.import(used.exports);
    return used;
  }

  void add_rules(const ast::File& file, const std::map<const ast::Use*, const Unit*>& used,
                 Unit& unit) {
    Placement placement;
    std::set<Where> names;
    bool starts_group = false;
    for (const ast::Statement& statement : file) {
      if (const auto* use = std::get_if<ast::Use>(&statement)) {
        unit.plan.splice(used.at(use)->plan);
      } else if (std::holds_alternative<ast::Then>(statement)) {
        starts_group = true;
      } else if (const auto* change = std::get_if<ast::StageChange>(&statement)) {
        attempt([&] { placement = check_placement(*change, phases_); });
      } else if (const auto* syntax = std::get_if<ast::Rule>(&statement)) {
        attempt([&] {
          if (!names.insert(syntax->name).second) {
            throw Fault(syntax->name, concat("this file already has a rule '", syntax->name, "'"));
          }
          Rule rule = check_rule(*syntax, placement.stage, environment(unit));
          rule.standard = unit.standard;
          result_->asks_effort |= rule.asks.effort;
          result_->has_offers |= rule.offer.has_value();
          rule.starts_group = std::exchange(starts_group, false);
          unit.plan.rules.push_back({&result_->rules.emplace_back(std::move(rule)), placement});
        });
      }
    }
  }

  void declare_in(Unit& unit, ast::OperatorDeclaration& syntax) {
    syntax.signature.op.standard = loading_dialects_;
    describe(unit, declare(*result_->dialects, std::move(syntax.signature)), syntax.rule);
  }

  void declare_in(Unit& /*unit*/, WordsSyntax& syntax) {
    for (WordDeclaration& word : syntax.words) word.standard = loading_dialects_;
    declare(*result_->dialects, syntax);
  }

  void declare_in(Unit& unit, const ast::Description& syntax) {
    for (const Where name : syntax.operators) {
      Operator& op = own(find_operator(name));
      add_traits(op.traits, syntax.traits);
      check_traits(op, name);
      describe(unit, op, syntax.rule);
    }
  }

  void declare_in(Unit& /*unit*/, const ast::TagDeclaration& syntax) { tags_.declare(syntax); }

  static void declare_in(Unit& unit, const ast::Fields& syntax) {
    for (std::int64_t position = 0; const Where name : syntax.names) {
      for (Scope* scope : {&unit.scope, &unit.own, &unit.exports})
        scope->fields[std::string(name)] = position;
      ++position;
    }
  }

  void declare_constant(Unit& unit, const ast::Function& syntax) {
    const std::string name(syntax.name);
    const OptionValue value{check_constant(syntax, environment(unit)), true};
    unit.scope.options[name] = value;
    if (!name.starts_with('_')) unit.own.options[name] = unit.exports.options[name] = value;
  }

  void declare_in(Unit& unit, const ast::Function& syntax) {
    if (syntax.constant) return declare_constant(unit, syntax);
    const Function& function =
        result_->functions.emplace_back(check_function(syntax, environment(unit)));
    const std::string name(syntax.name);
    if (!unit.standard && request_.natives.contains(name))
      warn({syntax.name, concat("this hides the host's function '", name, "'")});
    unit.scope.functions[name] = &function;
    if (!name.starts_with('_')) unit.own.functions[name] = unit.exports.functions[name] = &function;
  }

  void declare_in(Unit& unit, const ast::Pattern& syntax) {
    const auto pattern = std::make_shared<const NamedPattern>(NamedPattern{syntax, unit.scope});
    check_pattern(*pattern, environment(unit));
    const std::string name(syntax.name);
    unit.scope.patterns[name] = pattern;
    if (!name.starts_with('_')) unit.exports.patterns[name] = pattern;
  }

  void declare_in(Unit& unit, const ast::Relation& syntax) {
    for (const Where name : syntax.names)
      relations_.push_back({syntax.keyword, name, unit.plan.name});
  }

  void declare_in(Unit& unit, const ast::Option& syntax) {
    const std::string name(syntax.name);
    const auto given = request_.options.find(name);
    const auto text = given == request_.options.end() ? std::nullopt : std::optional(given->second);
    // Bound even if its value is refused, so that one mistake gives one message.
    unit.own.options[name] = unit.scope.options[name] = unit.exports.options[name] = {Unknown()};
    const Term& value = result_->options[name] = check_option(syntax, text, environment(unit));
    unit.own.options[name] = unit.scope.options[name] =
        unit.exports.options[name] = {value, !syntax.words.empty()};
  }

  void declare_in(Unit& /*unit*/, const ast::Phases& syntax) {
    if (!phases_.empty()) throw Fault(syntax.names[0], "the phases are already declared");
    phases_ = syntax.names;
  }

  static void declare_in(Unit& unit, const ast::Ordering& syntax) {
    unit.plan.orderings.push_back(syntax);
  }

  // These are handled in a file's second round, or by `load_used`.
  static void declare_in(Unit& /*unit*/, const ast::Rule& /*syntax*/) {}
  static void declare_in(Unit& /*unit*/, const ast::StageChange& /*syntax*/) {}
  static void declare_in(Unit& /*unit*/, const ast::Then& /*syntax*/) {}
  static void declare_in(Unit& /*unit*/, const ast::Use& /*syntax*/) {}

  void describe(const Unit& unit, const Operator& op, const ast::TypeRule& syntax) {
    if (!syntax.condition && !syntax.type && !syntax.strides && !syntax.region && !syntax.cost &&
        !syntax.scratch && !syntax.elements && !syntax.axes && !syntax.meaning)
      return;
    std::vector<TypeRule>& all = result_->formulas.by_operator;
    all.resize(result_->dialects->operator_count());
    check_type_rule(syntax, own(op), environment(unit), all[op.id]);
  }

  Operator& own(const Operator& op) {
    Operator* found = result_->dialects->find_own_operator(op.name);
    if (found == nullptr) throw SharedOperator();
    return *found;
  }

  const Operator& find_operator(Where name) {
    Dialects& dialects = *result_->dialects;
    if (dialects.find_operator(name) == nullptr && request_.declare_operator) {
      const Where text = result_->sources.add(concat("<declaration of ", name, ">"),
                                              request_.declare_operator(name));
      for (ast::Statement& statement : ast::parse_dialect(text)) {
        if (auto* op = std::get_if<ast::OperatorDeclaration>(&statement))
          declare(dialects, op->signature);
        if (const auto* words = std::get_if<WordsSyntax>(&statement)) declare(dialects, *words);
      }
    }
    const Operator* op = dialects.find_operator(name);
    if (op == nullptr) throw unknown_operator(dialects, name);
    return *op;
  }

  Environment environment(const Unit& unit) {
    return {unit.scope, *result_->dialects,
            [this](Where name) -> const Operator& { return find_operator(name); },
            [this](const Fault& fault) { warn(fault); }, tags_};
  }

  std::string standard_set_with_option(std::string_view name) const {
    Sources sources;
    for (const fs::path& file : files_in(request_.standard_folder, ".rules")) {
      if (sources.read(file).find(concat("\noption ", name, ":")) != Where::npos)
        return file.stem();
    }
    return "";
  }

  void check_given_options() {
    const auto declared = result_->options | std::views::keys;
    const std::vector<std::string> names(declared.begin(), declared.end());
    for (const std::string& name : request_.options | std::views::keys) {
      if (result_->options.contains(name)) continue;
      const std::string owner = standard_set_with_option(name);
      std::string hint =
          owner.empty() ? suggest(name, names)
                        : concat("it comes with the set '", owner, "', and with those that use it");
      if (hint.empty() && !names.empty()) hint = "the options are " + join(names);
      diagnostics_.push_back(
          {.message = concat("no given rule set has an option '", name, "'"), .hint = hint});
    }
  }

  void warn_of_unused_texts() {
    for (const auto& [name, text] : request_.texts) {
      if (units_.contains(identity(name))) continue;
      Diagnostic unused{.message = concat("the text '", printable(name), "' is not loaded"),
                        .hint = "name it among the sets, or 'use' it"};
      unused.severity = Severity::warning;
      result_->warnings.push_back(std::move(unused));
    }
  }

  /// A named pattern is checked at each use, but each place is reported once.
  void warn(const Fault& fault) {
    if (warned_.size() >= kMostDiagnostics || !warned_.insert(fault.where.data()).second) return;
    result_->warnings.push_back(result_->sources.diagnose(fault, Severity::warning));
  }

  /// Notes a mistake in one statement and goes on to the next. Gives whether there was none.
  bool attempt(const std::function<void()>& step) {
    try {
      step();
      return true;
    } catch (const Fault& fault) {
      if (broken_.contains(fault.where)) return false;
      if (diagnostics_.size() + 1 >= kMostDiagnostics) fail(fault);
      diagnostics_.push_back(result_->sources.diagnose(fault));
      return false;
    }
  }

  void note_broken(const ast::Statement& statement) {
    if (const auto* function = std::get_if<ast::Function>(&statement))
      broken_.insert(function->name);
    if (const auto* pattern = std::get_if<ast::Pattern>(&statement)) broken_.insert(pattern->name);
  }

  /// Gives up, as what follows would only repeat this mistake.
  [[noreturn]] void fail(const Fault& fault) const {
    std::vector<Diagnostic> all = diagnostics_;
    all.push_back(result_->sources.diagnose(fault));
    throw Error(std::move(all));
  }

  const LoadRequest& request_;
  std::shared_ptr<RuleSet> result_ = std::make_shared<RuleSet>();
  std::vector<Diagnostic> diagnostics_;
  std::map<fs::path, Unit> units_;
  std::vector<fs::path> open_;
  bool loading_dialects_ = false;
  Scope prelude_, natives_;
  TagTable tags_;
  std::vector<Where> phases_;
  std::vector<Relation> relations_;
  std::set<const char*> warned_;
  /// The definitions that have had their message, so that their uses need none.
  std::set<Where> broken_;
};

std::vector<Diagnostic> diagnostics_of(Loader&& loader) try {
  return std::move(loader).load()->warnings;
} catch (const Error& error) {
  return error.diagnostics();
}

}  // namespace

RuleChecker make_checker(const LoadRequest& request) {
  const auto kept = std::make_shared<const LoadRequest>(request);
  const auto base = std::make_shared<Loader>(*kept);
  try {
    base->load_standard_dialects();
  } catch (const Error& error) {
    return [all = error.diagnostics()](const LoadRequest& /*next*/) { return all; };
  }
  return [kept, base](const LoadRequest& next) {
    try {
      auto found = diagnostics_of(Loader(next, *base));
      // One without a file may lie in the dialects.
      if (std::ranges::count(found, "", &Diagnostic::file) == 0) return found;
    } catch (const SharedOperator&) {  // NOLINT(bugprone-empty-catch): it needs its own dialects
    }
    return diagnostics_of(Loader(next));
  };
}

std::vector<const Rule*> find_rules(const RuleSet& rules, Where name) {
  std::vector<const Rule*> found;
  std::vector<std::string> names;
  for (const Rule& rule : rules.rules) {
    if (rule.name == name) found.push_back(&rule);
    names.push_back(rule.name);
  }
  if (!found.empty()) return found;
  const std::string hint = suggest(name, names);
  throw Fault(name, concat("no given set has a rule '", name, "'"),
              hint.empty() ? "'regraft check SET' lists a set's rules" : hint);
}

std::shared_ptr<const RuleSet> load_rules(const LoadRequest& request) {
  return Loader(request).load();
}

}  // namespace regraft::impl
