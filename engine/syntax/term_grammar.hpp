// The grammar of terms: arguments, types and symbolic sizes.
//
//   term = number | string | none | true | false | ? | %value | @graph | [term, …] | type
//   type = name [<term, …>] | int<size> | name[size, …] [@device] [strides[size, …] | strides?]
//        | name[*] | ?
//   size = ? | sums and products of integers, symbols, ?N, and floordiv, mod, min or max of two
#pragma once

#include "ir/partial_types.hpp"
#include "ir/term.hpp"
#include "ir/text.hpp"
#include "syntax/lexical_grammar.hpp"

namespace regraft::impl::grammar {

inline constexpr x3::rule<struct SizeRule, Term> size{"size"};
inline constexpr x3::rule<struct SizeProductRule, Term> size_product{"size_product"};
inline constexpr x3::rule<struct SizeFactorRule, Term> size_factor{"size_factor"};
inline constexpr x3::rule<struct SizesRule, List> sizes{"sizes"};
inline constexpr x3::rule<struct WordRule, Word> word{"word"};
inline constexpr x3::rule<struct TensorRule, TensorType> tensor_type{"tensor_type"};
inline constexpr x3::rule<struct AnyTypeRule, Term> type{"type"};
inline constexpr x3::rule<struct LiteralRule, Term> literal{"literal"};
inline constexpr x3::rule<struct TermListRule, List> term_list{"term_list"};
inline constexpr x3::rule<struct TermRule, Term> term{"term"};

struct SizeCall {
  Where function;
  List arguments;
};
inline constexpr x3::rule<struct SizeCallRule, SizeCall> size_call{"size_call"};

constexpr auto combine(auto operation) {
  return act([operation](Term& a, const Term& b) { a = operation(size_of(a), size_of(b)); });
}

constexpr auto constant(auto value) {
  return [value](const auto& context) { x3::_val(context) = Term(value); };
}

inline constexpr auto whole_size = act([](Term& value, Where token) {
  value = read_number(token);
  if (!value.is<std::int64_t>()) throw Fault(token, "a size must be an integer");
});

inline constexpr int kMostDigitsOfUnknown = 18;
inline constexpr auto unknown_size =
    act([](Term& value, Where token) { value = Size::symbol(std::string(token)); });

inline constexpr auto symbol_or_call = act([](Term& value, const SizeCall& call) {
  if (call.arguments.empty()) {
    value = Size::symbol(std::string(call.function));
    return;
  }
  auto result = Size::call(call.function, size_of(call.arguments[0]), size_of(call.arguments[1]));
  if (!result) {
    throw Fault(call.function, concat("unknown function '", call.function, "' in a size"),
                "the functions are floordiv, mod, min, max and about");
  }
  value = *std::move(result);
});

inline constexpr auto resolve_value = [](const auto& context) {
  const Where token = x3::_attr(context);
  if (!state(context).resolve) throw Fault(token, "a value cannot stand here");
  x3::_val(context) = state(context).resolve(token);
};

inline const auto size_def = size_product[assign] >>
                             *(('+' >> need("a size", size_product)[combine(std::plus())]) |
                               ('-' >> need("a size", size_product)[combine(std::minus())]));

inline const auto size_product_def = size_factor[assign] >>
                                     *('*' >>
                                       need("a size", size_factor)[combine(std::multiplies())]);

inline const auto size_factor_def =
    nested(token(digit >> *(word_byte | '.'))[whole_size] | size_call[symbol_or_call] |
           token('?' >> x3::repeat(1, kMostDigitsOfUnknown)[digit])[unknown_size] |
           ('-' >> x3::eps[constant(0)] >> need("a size", size_factor)[combine(std::minus())]) |
           ('(' >> need("a size", size)[assign] >> need("')'", ')')));

inline const auto size_call_def = name[set(&SizeCall::function)] >>
                                  -('(' >> need("a size", size)[push(&SizeCall::arguments)] >>
                                    need("','", ',') >>
                                    need("a size", size)[push(&SizeCall::arguments)] >>
                                    need("')'", ')'));

inline const auto sizes_def =
    '[' >> items_until(']', "a size",
                       size[collect] |
                           token('?')[act([](List& all, Where) { all.emplace_back(Unknown()); })]);

inline const auto word_def =
    (keyword("int")[set(&Word::name)] >>
     -('<' >> need("a size", size)[push(&Word::parameters)] >> need("'>'", '>'))) |
    (indexed_name[set(&Word::name)] >>
     -('<' >> items_until('>', "a type or a literal", term[push(&Word::parameters)])));

inline const auto tensor_type_def =
    name[set(&TensorType::dtype)] >> sizes[set(&TensorType::shape)] >>
    -('@' >> need("a device", indexed_name)[set(&TensorType::device)]) >>
    -(token("strides" >> &(x3::lit('[') | '?')) >>
      (sizes[set(&TensorType::strides)] | x3::lit('?')[set(&TensorType::strides, Unknown())]));

inline const auto type_def =
    keyword("none")[constant(None())] | x3::lit('?')[constant(Unknown())] |
    (&(name >> '[' >> '*') >> name[act([](Term& t, Where w) { t = unranked(std::string(w)); })] >>
     '[' >> '*' >> need("']'", ']')) |
    tensor_type[assign] | word[assign];

inline const auto literal_def =
    token(-x3::lit('-') >> unsigned_number)[act([](Term& t, Where w) { t = read_number(w); })] |
    quoted[act([](Term& t, Where w) { t = read_string(w); })] |
    (keyword("none") | keyword("None"))[constant(None())] |
    (keyword("true") | keyword("True"))[constant(true)] |
    (keyword("false") | keyword("False"))[constant(false)];

inline const auto term_list_def = '[' >> items_until(']', "a value or a literal", term[collect]);

inline const auto term_def =
    nested(value_name[resolve_value] | literal[assign] | term_list[assign] | type[assign] |
           ('@' >> need("a graph's name",
                        name)[act([](Term& t, Where w) { t = GraphName{std::string(w)}; })]));

BOOST_SPIRIT_DEFINE(size, size_product, size_factor, size_call, sizes, word, tensor_type, type,
                    literal, term_list, term)

}  // namespace regraft::impl::grammar
