// The grammar of declarations. Signatures follow PyTorch's schemas.
//
//   op name.name(kind name [= term], …, *, …) -> kind | (kind [name], …) [is trait, …]
//   type name [<name, …>] [bytes N]
//   literal Kind = name[:N], …
#pragma once

#include <algorithm>

#include "syntax/declaration.hpp"
#include "syntax/term_grammar.hpp"

namespace regraft::impl::grammar {

inline constexpr x3::rule<struct KindRule, Kind> kind{"kind"};
inline constexpr x3::rule<struct ParameterRule, Parameter> parameter{"parameter"};
inline constexpr x3::rule<struct TraitsRule, Traits> traits{"traits"};
inline constexpr x3::rule<struct SignatureRule, OperatorSyntax> signature{"signature"};
inline constexpr x3::rule<struct TypeDeclarationRule, WordDeclaration> type_declaration{
    "type_declaration"};
inline constexpr x3::rule<struct LiteralsRule, WordsSyntax> literal_declarations{
    "literal_declarations"};
inline constexpr x3::rule<struct WordsRule, WordsSyntax> word_declarations{"word_declarations"};

inline constexpr auto raise_flag = act([](Traits& all, Where trait) {
  const auto flags = trait_flags();
  const auto flag = std::ranges::find(flags, trait, &TraitFlag::name);
  if (flag == flags.end()) {
    throw Fault(trait, concat("unknown trait '", trait, "'"),
                concat("the traits are ", join(flags, ", ", &TraitFlag::name),
                       ", effect(CLASS) and reads(CLASS)"));
  }
  all.*flag->member = true;
});

constexpr auto add_parameter(bool keyword_only) {
  return act([keyword_only](OperatorSyntax& syntax, Parameter next) {
    next.keyword_only = keyword_only;
    syntax.op.parameters.push_back(std::move(next));
  });
}

inline constexpr auto add_result = act(
    [](OperatorSyntax& syntax, Kind result) { syntax.op.results.push_back(std::move(result)); });

inline constexpr auto add_literal = act([](WordsSyntax& syntax, Where text) {
  const Where stem = text.substr(0, text.find(':'));
  syntax.words.push_back(
      {.name = std::string(stem), .kind = std::string(syntax.where), .indexed = stem != text});
});

inline constexpr auto set_bytes = act([](WordDeclaration& declared, Where text) {
  declared.bytes = read_number(text).as<std::int64_t>();
});

inline const auto kind_def = word[set(&Kind::base)] >>
                             -('(' >> need("a label", name)[set(&Kind::alias)] >>
                               -x3::lit('!')[set(&Kind::written, true)] >>
                               -("->" >> x3::lit('*')) >> need("')'", ')')) >>
                             -(x3::lit('?') >> &x3::lit('['))[set(&Kind::optional_items, true)] >>
                             -('[' >> *digit >> need("']'", ']'))[set(&Kind::list, true)] >>
                             -x3::lit('?')[set(&Kind::optional, true)];

inline const auto parameter_def = kind[set(&Parameter::kind)] >>
                                  need("the argument's name", name)[set(&Parameter::name)] >>
                                  -('=' >> need("a default", term)[set(&Parameter::fallback)]);

constexpr auto effect_class(const char* trait, auto member) {
  return keyword(trait) >> need("'('", '(') >> need("a class", name)[push(member)] >>
         need("')'", ')');
}

inline const auto traits_def = keyword("is") >>
                               need("a trait", effect_class("effect", &Traits::effects) |
                                                   effect_class("reads", &Traits::reads) |
                                                   name[raise_flag]) %
                                   ',';

inline constexpr auto note_place = (&token(identifier) >> here[push(&OperatorSyntax::places)]);
inline constexpr auto after_parameter = need("',' or ')'", ',' | &x3::lit(')'));

inline const auto signature_def =
    keyword("op") >> need("an operator's name, such as mylib.kernel",
                          dotted_name)[act([](OperatorSyntax& s, Where w) {
      s.where = w;
      s.op.name = w;
    })] >>
    need("'('", '(') >> *(note_place >> parameter[add_parameter(false)] >> after_parameter) >>
    -('*' >> need("','", ',') >>
      *(note_place >> parameter[add_parameter(true)] >> after_parameter)) >>
    need("an argument or ')'", ')') >> need("'->' and the results", "->") >>
    need("the results",
         (note_place >> kind[add_result]) |
             ('(' >> items_until(')', "a result", note_place >> kind[add_result] >> -name))) >>
    -traits[act([](OperatorSyntax& syntax, Traits all) { syntax.op.traits = std::move(all); })];

inline const auto type_declaration_def =
    name[set(&WordDeclaration::name)] >>
    -('<' >> items_until('>', "a parameter", name[push(&WordDeclaration::parameters)])) >>
    -(keyword("bytes") >> need("a number of bytes", token(+digit))[set_bytes]);

inline const auto literal_declarations_def = name[set(&WordsSyntax::where)] >> need("'='", '=') >>
                                             need("a literal", token(identifier >>
                                                                     -x3::lit(":N")))[add_literal] %
                                                 ',';

inline const auto word_declarations_def =
    (keyword("type") >> here[set(&WordsSyntax::where)] >>
     need("a type's name", type_declaration)[push(&WordsSyntax::words)]) |
    (keyword("literal") >> need("the name of a kind", literal_declarations)[assign]);

BOOST_SPIRIT_DEFINE(kind, parameter, traits, signature, type_declaration, literal_declarations,
                    word_declarations)

}  // namespace regraft::impl::grammar
