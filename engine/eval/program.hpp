// Rules after checking: names are resolved, variables are slots of a frame, and patterns are flat
// lists of steps. Nothing here changes after loading.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "eval/sort.hpp"
#include "ir/operator.hpp"
#include "ir/stage.hpp"
#include "syntax/ast.hpp"

namespace regraft::impl {

struct Builtin;
class Call;
struct Function;
struct Step;
using Slot = std::uint32_t;

/// A checked expression.
struct Code {
  enum class Form : std::uint8_t {
    constant,  // `value`
    variable,  // `slot`
    builtin,   // `builtin` of the operands
    function,  // `function` of the operands
    word,      // the type `value`, with the operands as its parameters
    build,     // a new node of `op`: an operand for each parameter, then maybe an annotation
    call,      // a new node of the operator that operands[0] names, with these arguments and types
    nest,      // a new graph that computes the values operands[1] from the values operands[0]
    unnest,    // copies of the nodes of the graph operands[0], on the values operands[1]
    list,      // of the operands
    both,      // operands[0] and operands[1]
    either,    // operands[0] or operands[1]
    conditional,  // operands[0] if operands[1] else operands[2]
    // operands[0] for each way that `steps` succeed, while operands[1] holds if there is one. That
    // sees the items so far in `slot`, if `value` is true.
    comprehension,
    // `slot` starts as operands[1], and becomes operands[0] for each way that `steps` succeed
    fold,
    test,  // whether `steps` can succeed
    let,   // operands[0] if `steps` succeed, and else unknown
  };

  Form form = Form::constant;
  Where where = {};
  Term value = {};
  Slot slot = 0;
  const Builtin* builtin = nullptr;
  const Function* function = nullptr;
  const Operator* op = nullptr;
  std::vector<Code> operands = {};
  std::vector<Step> steps;
  Sort sort = sort::kAny;
  /// All of the expression's text. Empty for code that no file spelled out.
  Where text = {};
};

/// One test or binding of a match. A match is a way for all steps of a list to succeed in turn.
struct Step {
  enum class Form : std::uint8_t {
    call,    // `slot` is a node of `op`; its arguments go to the slots from `first`
    equals,  // `slot` equals `code`
    unpack,  // `slot` is a list of `count` items, which go to the slots from `first`
    where,   // `code` holds
    let,     // `slot` takes `code`
    choice,  // one of `branches` succeeds on `slot`
    each,    // `slot` takes each item of `code` in turn
    before,  // `slot` takes each node before `code` in turn, the nearest first
    after,   // likewise
  };
  /// The argument that a slot was loaded from, where that is a dimension.
  struct Dimension {
    Slot node;
    std::size_t parameter;
  };

  struct Load {
    std::size_t parameter;
    bool dimension;
  };

  Form form;
  Slot slot = 0;
  Code code = {};
  const Operator* op = nullptr;
  /// For `call`: which result of the node the slot must be.
  std::optional<std::size_t> result = {};
  Slot first = 0;
  std::size_t count = 0;
  /// For `call`: the arguments that later steps look at.
  std::vector<Load> loads = {};
  /// For `unpack`: more items may follow, and may go to one more slot as a list.
  bool open = false, binds_rest = false;
  /// For `each`: an item that cannot be decided ends the search.
  bool in_order = false;
  std::optional<Dimension> dimension = {};
  /// For `equals`: how far a number may be off, as a share of its size.
  double tolerance = 0;
  std::vector<std::vector<Step>> branches = {};
};

/// What code asks of the planner, also through the functions that it calls.
struct Asks {
  bool effort = false, whole_step = false;

  void operator|=(const Asks& more) {
    effort |= more.effort;
    whole_step |= more.whole_step;
  }
};

struct Function {
  std::size_t arity = 0;
  std::size_t frame_size = 0;
  Code body = {};
  /// It creates nodes, so it cannot be called from a condition.
  bool builds = false;
  /// The length of the longest chain of calls that starts here.
  std::size_t call_depth = 1;
  /// It looks at more of the graph than its arguments' types.
  bool inspects = false;
  Asks asks = {};
  /// The parameters that it takes for the names of tags.
  std::vector<Slot> tag_names = {};
  /// Of the last parameters.
  List defaults = {};
  /// A host's code, in the place of the body.
  std::function<Term(const Call&)> native = {};
};

/// Expressions over an operator's arguments. In the slot after them, `strides` and `elements` also
/// have the result's type, and `region` the result's index. `axes` and `meaning` have all results
/// and all arguments. `cost` and `scratch` have the first result's type and the bytes moved, and
/// see types in the place of values.
struct TypeRule {
  std::size_t frame_size = 0;
  std::optional<Code> condition, type, strides, region, elements, axes, meaning, cost, scratch;
  /// `condition` or `type` looks at more of the graph than the arguments' types.
  bool inspects = false;
  /// `strides` does so too, and thus may look at the operands' strides.
  bool strides_inspect = false;
};

struct Action {
  ast::Verb verb;
  Where where;
  std::string name;
  Slot slot = 0;
  Code subject = {};
  Code object = {};
  bool after = false;
  /// For `each`: the body runs for each way that the steps succeed.
  std::vector<Step> steps = {};
  /// For `branch`, the subject chooses between these.
  std::vector<Action> body = {}, otherwise = {};
};

struct Rule {
  static constexpr Slot kRoot = 0;

  std::string name;
  Where where;
  bool once = false;
  bool required = false;
  bool standard = false;
  std::vector<std::string> changes = {};
  /// The error that it allows itself, if it is approximate.
  std::optional<double> tolerance = {};
  std::optional<std::size_t> root_result = {};
  /// The steps that compute the key of `order by`, and the price class of an `offer`.
  std::optional<std::size_t> order = {}, offer = {};
  Asks asks = {};
  /// It does not run together with the rule before it.
  bool starts_group = false;
  /// Whether the pattern alone decides a match, so that only a nearby edit can create one.
  bool local = true;
  std::size_t frame_size = 0;
  std::vector<Step> steps = {};
  std::vector<Action> actions = {};
};

}  // namespace regraft::impl
