// The grammar of expressions and patterns, from the loosest binding to the tightest:
//
//   a if c else b   or   and   not   == != < <= > >= in is   + -   * / // %   |   -a   **
//   a[i] a[i : j] a.name f32[a, b]@device
//
// and then literals, names, calls, `name @ pattern`, lists and comprehensions.
#pragma once

#include <algorithm>

#include "syntax/ast.hpp"
#include "syntax/term_grammar.hpp"

namespace regraft::impl::grammar {

using ast::Expr;
using Form = Expr::Form;

inline constexpr x3::rule<struct ExpressionRule, Expr> expression{"expression"};
inline constexpr x3::rule<struct BranchesRule, Expr> branches{"branches"};
inline constexpr x3::rule<struct DisjunctionRule, Expr> disjunction{"disjunction"};
inline constexpr x3::rule<struct ConjunctionRule, Expr> conjunction{"conjunction"};
inline constexpr x3::rule<struct NegationRule, Expr> negation{"negation"};
inline constexpr x3::rule<struct ComparisonRule, Expr> comparison{"comparison"};
inline constexpr x3::rule<struct SumRule, Expr> sum{"sum"};
inline constexpr x3::rule<struct ProductRule, Expr> product{"product"};
inline constexpr x3::rule<struct AlternativesRule, Expr> alternatives{"alternatives"};
inline constexpr x3::rule<struct SignedRule, Expr> signed_operand{"signed_operand"};
inline constexpr x3::rule<struct OperandRule, Expr> operand{"operand"};
inline constexpr x3::rule<struct PrimaryRule, Expr> primary{"primary"};
inline constexpr x3::rule<struct BracketsRule, Expr> brackets{"brackets"};
inline constexpr x3::rule<struct ElementRule, Expr> element{"element"};
inline constexpr x3::rule<struct CallArgumentRule, Expr> call_argument{"call_argument"};

inline void extend(Expr& expr, Where more) {
  if (expr.text.data() == nullptr) expr.text = expr.where;
  expr.text =
      Where(std::min(expr.text.begin(), more.begin()), std::max(expr.text.end(), more.end()));
}

/// Matches its subject, and adds all that it matched to the expression's text.
template <class Subject>
struct Spanned : x3::unary_parser<Subject, Spanned<Subject>> {
  static constexpr bool is_pass_through_unary = true;
  constexpr explicit Spanned(const Subject& subject)
      : x3::unary_parser<Subject, Spanned>(subject) {}

  bool parse(const char*& first, const char* last, const auto& context, Expr& expr,
             auto& attribute) const {
    x3::skip_over(first, last, context);
    const char* start = first;
    if (!this->subject.parse(first, last, context, expr, attribute)) return false;
    extend(expr, Where(start, first));
    return true;
  }
};

constexpr auto spanned(const auto& subject) { return Spanned(subject); }

inline void adopt(Expr& parent, Expr child) {
  extend(parent, child.text.data() == nullptr ? child.where : child.text);
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kDeepestNesting) throw too_deep(child.where);
  parent.children.push_back(std::move(child));
}

/// Makes the matched token the start of a new node.
constexpr auto start(Form form) {
  return act([form](Expr& expr, Where where) { expr = {form, where}; });
}

/// Makes what has been parsed so far the first child of a new node.
constexpr auto wrap(Form form) {
  return act([form](Expr& expr, Where where) { adopt(expr, std::exchange(expr, {form, where})); });
}

inline constexpr auto child = act(adopt);

constexpr auto literal_child(auto value) {
  return act([value](Expr& expr, Where where) { adopt(expr, {Form::literal, where, {}, value}); });
}

constexpr auto chain(const auto& item, const auto& sign) {
  return item[assign] >> *(sign[wrap(Form::call)] >> need("an expression", item)[child]);
}

constexpr auto prefix(const auto& sign, const auto& item) {
  return sign[start(Form::call)] >> need("an expression", nested(item))[child];
}

inline constexpr auto an_expression = need("an expression", expression);
inline constexpr auto a_pattern = need("a pattern", alternatives);

inline constexpr auto choose = act([](Expr& expr, Expr tail) {
  adopt(expr, std::exchange(expr, {Form::conditional, tail.where}));
  for (Expr& part : tail.children) adopt(expr, std::move(part));
});

inline const auto expression_def = nested(disjunction[assign] >> -branches[choose]);

/// An `if` whose condition a brace follows starts the next edit.
inline const auto branches_def = keyword("if")[start(Form::conditional)] >>
                                 need("a condition", disjunction)[child] >> !x3::lit('{') >>
                                 (&x3::lit(']') |
                                  (need("'else'", keyword("else")) >> an_expression[child]));

inline const auto disjunction_def = chain(conjunction, keyword("or"));
inline const auto conjunction_def = chain(negation, keyword("and"));
inline const auto negation_def = prefix(keyword("not"), negation) | comparison[assign];

inline const auto comparison_def = sum[assign] >>
                                   -((token(x3::lit("==") | "!=" | "<=" | ">=" | '<' | '>' |
                                            ("in" >> !word_byte))[wrap(Form::call)] >>
                                      need("an expression", sum)[child]) |
                                     (keyword("is")[wrap(Form::test)] >> a_pattern[child]));

inline const auto sum_def = chain(product, token(x3::lit('+') | '-'));
inline const auto alternatives_def = signed_operand[assign] >>
                                     *(token('|')[wrap(Form::either)] >>
                                       need("a pattern", signed_operand)[child]);
inline const auto product_def = chain(alternatives, token(x3::lit('*') | "//" | '/' | '%'));
inline const auto signed_operand_def =
    prefix(token('-' >> &(unsigned_number >> *space >> "**")), signed_operand) |
    (operand[assign] >>
     -(token("**")[wrap(Form::call)] >> need("an expression", nested(signed_operand))[child])) |
    prefix(token('-'), signed_operand);

inline constexpr auto bound = expression[child] | here[literal_child(None())];

inline constexpr auto on_device = act([](Expr& type, Where device) {
  type.value = Word{std::string(device)};
  extend(type, device);
});

inline const auto operand_def =
    primary[assign] >>
    *((token('[')[wrap(Form::index)] >>
       (&x3::lit(']') | (bound >> ((x3::lit(':')[set(&Expr::form, Form::slice)] >> bound) |
                                   *(',' >> an_expression[child])))) >>
       need("']'", token(']'))[act(extend)] >>
       -('@' >> need("a device", indexed_name)[on_device])) |
      field_name[wrap(Form::field)]);

inline constexpr auto arguments = '(' >> items_until(')', "an argument", call_argument[child]);

inline constexpr auto annotation =
    -(token(':')[wrap(Form::typed)] >> need("a type", nested(operand))[child]);

inline const auto primary_def = spanned(
    (&(dotted_name >> (x3::lit('(') | '?')) >> dotted_name[start(Form::call)] >>
     -x3::lit('?')[set(&Expr::form, Form::optional)] >>
     need("'(' and the operator's arguments", arguments) >> annotation) |
    (&(keyword("constant") >> '(') >> variable[start(Form::call)] >> arguments >> annotation) |
    (&(variable >> '(') >> variable[start(Form::call)] >> arguments) |
    (here[start(Form::literal)] >>
     (literal[set(&Expr::value)] | x3::lit('?')[set(&Expr::value, Unknown())] |
      (&compound_word >> word[set(&Expr::value)]))) |
    (variable[start(Form::name)] >> -(x3::lit('@')[set(&Expr::form, Form::named)] >>
                                      nested(need("a pattern", signed_operand))[child])) |
    brackets[assign] | ('(' >> an_expression[assign] >> need("')'", ')')));

inline constexpr auto scan = act([](Expr& list, Where direction) {
  list.form = Form::comprehension;
  if (direction != "in") list.value = std::string(direction);
});

inline constexpr auto comprehension_tail =
    need("'in', 'before' or 'after'",
         keyword("in")[scan] | keyword("before")[scan] | keyword("after")[scan]) >>
    need("a list or a node", disjunction)[child] >>
    ((keyword("if") >> an_expression[child]) | here[literal_child(true)]) >>
    -(keyword("while") >> an_expression[child]) >> need("']'", ']');

/// `[u in list if c]` is short for `[u for u in list if c]`. It has been parsed as a list of one
/// conditional that lacks its `else`. The checker refuses any other such conditional.
inline constexpr auto expand_filter = [](const auto& context) {
  Expr& list = x3::_val(context);
  if (list.children[0].form != Form::conditional || list.children[0].children.size() != 2) return;
  std::vector<Expr>& parts = list.children[0].children;
  if (parts[0].where != "in" || parts[0].children[0].form != Form::name) return;
  std::vector<Expr>& sides = parts[0].children;
  list.children = {sides[0], sides[0], std::move(sides[1]), std::move(parts[1])};
  list.form = Form::comprehension;
};

inline const auto brackets_def =
    token('[')[start(Form::list)] >>
    (']' | (need("an expression", element)[child] >>
            need("',' or ']'", (keyword("for") >> a_pattern[child] >> comprehension_tail) |
                                   x3::lit(']')[expand_filter] |
                                   (',' >> items_until(']', "an expression", element[child])))));

inline const auto element_def =
    (token("..")[start(Form::rest)] >> -(&variable >> nested(primary)[child])) | expression[assign];

inline constexpr auto labelled = act([](Expr& expr, Expr argument) {
  argument.label = expr.label;
  expr = std::move(argument);
});

inline const auto call_argument_def = (&(name >> '=' >> !(x3::lit('=') | '>')) >>
                                       name[set(&Expr::label)] >> '=' >> an_expression[labelled]) |
                                      element[assign];

BOOST_SPIRIT_DEFINE(expression, branches, disjunction, conjunction, negation, comparison, sum,
                    product, alternatives, signed_operand, operand, primary, brackets, element,
                    call_argument)

}  // namespace regraft::impl::grammar
