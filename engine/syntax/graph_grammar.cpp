// The grammar of graph files.
//
//   regraft 1
//   declaration…
//   graph name [(name=term, …)] {
//     [%name, … =] dialect.op(term, …, name=term, …) [: type, …] [{name[=term], …}]
//     %name = param "name" : type  |  %name = input : type  |  %name = constant term : type
//     return term, …
//   backward:
//     grad %name = %name
//   }
#include "syntax/declaration_grammar.hpp"
#include "syntax/graph_lines.hpp"

namespace regraft::impl {
namespace grammar {
namespace {

constexpr x3::rule<struct PlainItemRule, Item> plain_item{"plain_item"};
constexpr x3::rule<struct ArgumentRule, Item> argument{"argument"};
constexpr x3::rule<struct ResultTypeRule, Item> result_type{"result_type"};
constexpr x3::rule<struct TagRule, Item> tag{"tag"};
constexpr x3::rule<struct NodeRule, NodeLine> node{"node"};
constexpr x3::rule<struct HeaderRule, HeaderLine> header{"header"};
constexpr x3::rule<struct OuterLineRule, OuterLine> outer_line{"outer_line"};
constexpr x3::rule<struct BodyLineRule, BodyLine> body_line{"body_line"};

constexpr auto role(const char* text, Role which) {
  return keyword(text)[act([which](NodeLine& line, Where where) {
    line.op = where;
    line.role = which;
  })];
}

constexpr auto place = here[set(&Item::where)];
constexpr auto to_arguments = push(&NodeLine::arguments);

const auto plain_item_def = place >> term[set(&Item::term)];

const auto argument_def = place >> -(&(name >> '=') >> name[set(&Item::label)] >> '=') >>
                          need("a value or a literal", term)[set(&Item::term)];

const auto result_type_def = place >> type[set(&Item::term)];

const auto tag_def = place >> name[set(&Item::label)] >> x3::eps[set(&Item::term, true)] >>
                     -('=' >> need("a literal", term)[set(&Item::term)]);

const auto operation =
    (dotted_name[set(&NodeLine::op)] >> need("'('", '(') >>
     items_until(')', "an argument", argument[to_arguments])) |
    role("input", Role::input) |
    (role("param", Role::param) >>
     need("the parameter's name in quotes", &quoted >> plain_item[to_arguments])) |
    (role("constant", Role::constant) >> need("the constant's elements", plain_item)[to_arguments]);

const auto definition = value_name[push(&NodeLine::results)] >>
                        *(',' >> need("a result's name", value_name)[push(&NodeLine::results)]) >>
                        need("'='", '=') >>
                        need("an operator, 'param', 'input' or 'constant'", operation) >>
                        need("':' and a type", ':') >>
                        need("a type", result_type)[push(&NodeLine::types)] % ',';

const auto one_value = need("a value", &value_name >> plain_item[to_arguments]);

const auto node_def = (definition | operation |
                       (role("backward", Role::boundary) >> need("':'", ':')) |
                       (role("return", Role::output) >> -(plain_item[to_arguments] % ',')) |
                       (role("grad", Role::grad) >> one_value >> need("'='", '=') >> one_value)) >>
                      -('{' >> items_until('}', "a tag", tag[push(&NodeLine::tags)]));

const auto header_def = keyword("graph") >>
                        need("the graph's name", name)[set(&HeaderLine::name)] >>
                        -('(' >>
                          items_until(')', "a property", tag[push(&HeaderLine::properties)])) >>
                        need("'{'", '{');

const auto outer_line_def =
    x3::eoi | header[assign] | signature[assign] | word_declarations[assign] |
    (keyword("regraft") >>
     need("the format's version",
          token(+digit))[act([](OuterLine& line, Where number) { line = VersionLine{number}; })]);

const auto body_line_def =
    x3::eoi | node[assign] | token('}')[act([](BodyLine& line, Where) { line = ClosingLine(); })];

BOOST_SPIRIT_DEFINE(plain_item, argument, result_type, tag, node, header, outer_line, body_line)

}  // namespace
}  // namespace grammar

OuterLine parse_outer_line(Where line) {
  grammar::State state{line};
  return grammar::parse_all(state, grammar::outer_line, "'regraft 1', a declaration or 'graph'");
}

BodyLine parse_body_line(Where line, std::function<ValueId(Where)> resolve) {
  grammar::State state{line, std::move(resolve)};
  return grammar::parse_all(state, grammar::body_line, "a node or '}'");
}

Term parse_type(Where text) {
  grammar::State state{text};
  return grammar::parse_all(state, grammar::type, "a type");
}

Term parse_term(Where text) {
  grammar::State state{text};
  return grammar::parse_all(state, grammar::term, "a literal or a type");
}

bool is_name(std::string_view text) {
  return grammar::x3::parse(text.begin(), text.end(), grammar::identifier >> grammar::x3::eoi);
}

bool is_value_name(std::string_view text) {
  using namespace grammar;
  return x3::parse(text.begin(), text.end(), +(word_byte | '.') >> x3::eoi);
}

}  // namespace regraft::impl
