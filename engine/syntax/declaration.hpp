// Declarations of operators, types and literals, which all three kinds of file can hold.
#pragma once

#include <vector>

#include "ir/dialects.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl {

struct OperatorSyntax {
  Where where;
  Operator op;
  /// Where the kind of each parameter stands, and then that of each result.
  std::vector<Where> places;
};

struct WordsSyntax {
  Where where;
  std::vector<WordDeclaration> words;
};

/// Checks the declaration and adds it. Declaring an operator again is allowed with the same
/// signature, and with the same traits or none.
const Operator& declare(Dialects& dialects, OperatorSyntax syntax);

/// Checks the declarations and adds those that are new.
void declare(Dialects& dialects, const WordsSyntax& syntax);

/// Throws if `traits` contradict each other or the operator's signature.
void check_traits(const Operator& op, Where where);

Fault unknown_operator(const Dialects& dialects, Where name);

}  // namespace regraft::impl
