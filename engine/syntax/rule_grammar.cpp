// The grammars of rule files and of dialect files. docs/rules.md describes each construct.
#include "syntax/ast.hpp"
#include "syntax/declaration_grammar.hpp"
#include "syntax/expression_grammar.hpp"

namespace regraft::impl {
namespace grammar {
namespace {

using namespace ast;

constexpr x3::rule<struct TypeClausesRule, ast::TypeRule> type_rule{"type_rule"};
constexpr x3::rule<struct OperatorRule, OperatorDeclaration> operator_declaration{
    "operator_declaration"};
constexpr x3::rule<struct DescriptionRule, Description> description{"description"};
constexpr x3::rule<struct LetRule, Clause> let_clause{"let_clause"};
constexpr x3::rule<struct TagRule, TagDeclaration> tag_declaration{"tag_declaration"};
constexpr x3::rule<struct FieldsRule, Fields> fields{"fields"};
constexpr x3::rule<struct FunctionRule, Function> function{"function"};
constexpr x3::rule<struct OptionRule, Option> option{"option"};
constexpr x3::rule<struct UseRule, Use> use{"use"};
constexpr x3::rule<struct PhasesRule, Phases> phases{"phases"};
constexpr x3::rule<struct DialectStatementRule, Statement> dialect_statement{"dialect_statement"};
constexpr x3::rule<struct DialectFileRule, File> dialect_file{"dialect_file"};

const auto type_rule_def = -(keyword("where") >> an_expression[set(&ast::TypeRule::condition)]) >>
                           -(keyword("gives") >> an_expression[set(&ast::TypeRule::type)]) >>
                           -(keyword("strides") >> an_expression[set(&ast::TypeRule::strides)]) >>
                           -(keyword("covers") >> an_expression[set(&ast::TypeRule::region)]) >>
                           -(keyword("holds") >> an_expression[set(&ast::TypeRule::elements)]) >>
                           -(keyword("axes") >> an_expression[set(&ast::TypeRule::axes)]) >>
                           -(keyword("means") >> an_expression[set(&ast::TypeRule::meaning)]) >>
                           -(keyword("costs") >> an_expression[set(&ast::TypeRule::cost)]) >>
                           -(keyword("scratch") >> an_expression[set(&ast::TypeRule::scratch)]);

const auto operator_declaration_def =
    signature[set(&OperatorDeclaration::signature)] >> type_rule[set(&OperatorDeclaration::rule)];

const auto description_def =
    keyword("describe") >>
    need("an operator", token(dotted_name | keyword("constant")))[push(&Description::operators)] %
        ',' >>
    -traits[set(&Description::traits)] >> type_rule[set(&Description::rule)];

const auto let_clause_def = keyword("let")[set(&Clause::form, Clause::Form::let)] >>
                            a_pattern[set(&Clause::pattern)] >>
                            need("'='", '=') >> an_expression[set(&Clause::value)];

constexpr auto add_default = act([](Function& parsed, Expr fallback) {
  fallback.label = parsed.parameters.back();
  parsed.defaults.push_back(std::move(fallback));
});

const auto function_def =
    keyword("def") >> need("the function's name", variable)[set(&Function::name)] >>
    (token('=')[set(&Function::constant, true)] |
     (need("'(' or '='", '(') >>
      items_until(')', "a parameter",
                  variable[push(&Function::parameters)] >> -('=' >> an_expression[add_default])) >>
      ((+let_clause[push(&Function::bindings)] >> need("'=>'", "=>")) | need("'='", '=')))) >>
    an_expression[set(&Function::body)];

const auto tag_declaration_def =
    keyword("tag") >> need("the tag's name", name)[set(&TagDeclaration::name)] >>
    need("':' and a type", ':') >>
    (name[push(&TagDeclaration::alternatives)] |
     need("a type, or a word in quotes", quoted)[push(&TagDeclaration::alternatives)] % '|');

const auto fields_def = keyword("fields") >>
                        need("a field's name", name)[push(&Fields::names)] % ',';

const auto option_def = keyword("option") >>
                        need("the option's name", variable)[set(&Option::name)] >>
                        need("':' and a type", ':') >> need("a type", name)[set(&Option::type)] >>
                        *('|' >> need("a word in quotes", quoted)[push(&Option::words)]) >>
                        need("'=' and a default", '=') >>
                        need("a default", signed_operand)[set(&Option::fallback)] >>
                        -(keyword("where") >> an_expression[set(&Option::condition)]);

const auto use_def = keyword("use") >>
                     need("a standard set's name or a path in quotes",
                          quoted[set(&Use::target)] | dotted_name[set(&Use::target)] |
                              name[set(&Use::target)]);

const auto phases_def = keyword("phases") >> need("a phase", name)[push(&Phases::names)] % ',';

const auto dialect_statement_def = operator_declaration[assign] | word_declarations[assign] |
                                   description[assign] | function[assign] | option[assign] |
                                   use[assign] | phases[assign] | tag_declaration[assign] |
                                   fields[assign];

const auto dialect_file_def = *(!x3::eoi >> need("a declaration", dialect_statement)[collect]);

BOOST_SPIRIT_DEFINE(type_rule, operator_declaration, description, let_clause, tag_declaration,
                    fields, function, option, use, phases, dialect_statement, dialect_file)

constexpr x3::rule<struct ConditionRule, Clause> condition{"condition"};
constexpr x3::rule<struct ClauseRule, Clause> clause{"clause"};
constexpr x3::rule<struct ActionRule, Action> action{"action"};
constexpr x3::rule<struct BranchRule, Action> branch{"branch"};
constexpr x3::rule<struct ReplacementRule, Action> replacement{"replacement"};
constexpr x3::rule<struct RuleRule, Rule> rule{"rule"};
constexpr x3::rule<struct StageRule, StageChange> stage_change{"stage_change"};
constexpr x3::rule<struct OrderingRule, Ordering> ordering{"ordering"};
constexpr x3::rule<struct PatternRule, Pattern> named_pattern{"named_pattern"};
constexpr x3::rule<struct RelationRule, Relation> relation{"relation"};
constexpr x3::rule<struct ThenRule, Then> then{"then"};
constexpr x3::rule<struct RuleFileRule, File> rule_file{"rule_file"};

const auto condition_def = keyword("where") >> need("a condition", expression)[set(&Clause::value)];

const auto clause_def =
    condition[assign] |
    (keyword("order") >> keyword("by")[set(&Clause::form, Clause::Form::order)] >>
     an_expression[set(&Clause::value)]) |
    (keyword("offer")[set(&Clause::form, Clause::Form::offer)] >>
     need("the bytes that it saves", expression)[set(&Clause::pattern)] >>
     need("'for' and the seconds that it costs", keyword("for")) >>
     an_expression[set(&Clause::value)]) |
    let_clause[assign] |
    (keyword("for")[set(&Clause::form, Clause::Form::each)] >> a_pattern[set(&Clause::pattern)] >>
     need("'in'", keyword("in")) >> an_expression[set(&Clause::value)]);

constexpr auto verb(const char* text, Verb which) {
  return keyword(text)[act([which](Action& parsed, Where where) {
    parsed.verb = which;
    parsed.where = where;
  })];
}

constexpr auto subject = an_expression[set(&Action::subject)];
constexpr auto object = an_expression[set(&Action::object)];
constexpr auto binding = need("a name", variable)[set(&Action::name)] >>
                         need("'='", '=') >> subject;
constexpr auto position =
    need("'before' or 'after'", keyword("before") | keyword("after")[set(&Action::after, true)]) >>
    object;

constexpr auto block(auto edits) {
  return need("'{'", '{') >> *nested(action[push(edits)]) >> need("an edit or '}'", '}');
}

const auto branch_def = verb("if", Verb::branch) >>
                        need("a condition", disjunction)[set(&Action::subject)] >>
                        block(&Action::body) >>
                        -(keyword("else") >>
                          (nested(branch[push(&Action::otherwise)]) | block(&Action::otherwise)));

const auto action_def =
    branch[assign] | (verb("let", Verb::let) >> binding) |
    (verb("for", Verb::each) >> a_pattern[set(&Action::subject)] >> need("'in'", keyword("in")) >>
     object >> block(&Action::body)) |
    (verb("insert", Verb::insert) >> ((&(variable >> '=') >> binding) | subject) >> position) |
    (verb("clone", Verb::clone) >> binding >> position) |
    (verb("move", Verb::move) >> subject >> position) |
    (verb("replace", Verb::replace) >> subject >> need("'with'", keyword("with")) >> object) |
    (verb("redirect", Verb::redirect) >> subject >> need("'to'", keyword("to")) >> object) |
    (verb("retype", Verb::retype) >> subject >> need("'to'", keyword("to")) >> object) |
    (verb("erase", Verb::erase) >> subject) | (verb("error", Verb::error) >> subject) |
    (!(keyword("tag") >> name >> ':') >> verb("tag", Verb::tag) >> subject >>
     need("the tag's name", name)[set(&Action::name)] >> -('=' >> object));

const auto replacement_def = here[set(&Action::where)] >> expression[set(&Action::object)];

constexpr auto set_tolerance = act([](Rule& parsed, Where token) {
  const Term number = normalized({{"float"}}, read_number(token));
  if (!(number.as<double>() < 1)) throw Fault(token, "a tolerance must be below 1");
  parsed.tolerance = number.as<double>();
});

constexpr auto modifier =
    keyword("once")[set(&Rule::once, true)] | keyword("required")[set(&Rule::required, true)] |
    (keyword("changes") >> need("a class of effects", name)[push(&Rule::changes)] % ',') |
    (keyword("approximate")[set(&Rule::tolerance, 0.0)] >> -token(unsigned_number)[set_tolerance]);

const auto rule_def = (keyword("rule") | keyword("ensure")[set(&Rule::ensures, true)]) >>
                      need("the rule's name", name)[set(&Rule::name)] >> *modifier >>
                      need("':'", ':') >> a_pattern[set(&Rule::pattern)] >>
                      *clause[push(&Rule::clauses)] >> need("'=>'", "=>") >>
                      need("a replacement or an edit",
                           +action[push(&Rule::actions)] | replacement[push(&Rule::actions)]) >>
                      *condition[push(&Rule::clauses)];

const auto stage_change_def = keyword("stage") >> need("a stage", name)[set(&StageChange::stage)] >>
                              -(',' >> need("a phase", name)[set(&StageChange::phase)]);

const auto ordering_def =
    (keyword("before") | keyword("after")[set(&Ordering::after, true)] |
     keyword("follows")[set(&Ordering::after, true)][set(&Ordering::within_phase, true)]) >>
    need("a rule set's name", name)[push(&Ordering::sets)] % ',';

const auto named_pattern_def =
    keyword("pattern") >> need("the pattern's name", variable)[set(&Pattern::name)] >>
    need("'('", '(') >> items_until(')', "a parameter", variable[push(&Pattern::parameters)]) >>
    need("'='", '=') >> a_pattern[set(&Pattern::body)] >> *clause[push(&Pattern::clauses)];

const auto relation_def = token((x3::lit("provides") | "requires" | "conflicts") >>
                                !word_byte)[set(&Relation::keyword)] >>
                          need("a name", name)[push(&Relation::names)] % ',';

const auto then_def = keyword("then")[set(&Then::where)];

constexpr auto note_start = [](const auto& context) {
  if (auto* starts = state(context).starts) starts->push_back(x3::_attr(context).data());
};

const auto rule_file_def =
    *(!x3::eoi >> here[note_start] >>
      need("'rule' or a declaration", rule[collect] | stage_change[collect] | ordering[collect] |
                                          named_pattern[collect] | relation[collect] |
                                          then[collect] | dialect_statement[collect]));

BOOST_SPIRIT_DEFINE(condition, clause, branch, action, replacement, rule, stage_change, ordering,
                    named_pattern, relation, then, rule_file)

}  // namespace
}  // namespace grammar

ast::File ast::parse_rules(Where text, std::vector<const char*>* starts) {
  grammar::State state{.text = text, .starts = starts};
  return grammar::parse_all(state, grammar::rule_file, "rules");
}

ast::File ast::parse_dialect(Where text) {
  grammar::State state{text};
  return grammar::parse_all(state, grammar::dialect_file, "declarations");
}

}  // namespace regraft::impl
