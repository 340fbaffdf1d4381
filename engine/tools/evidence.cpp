#include "tools/evidence.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kMostLines = 16;
constexpr std::size_t kMostItems = 8;
/// Counting all the uses of a value at each of its users would take quadratic time.
constexpr std::size_t kMostUses = 100;

/// The expression's text on one line.
std::string flattened(Where text) { return join(split_lines(text), " ", trimmed); }

class Witness {
 public:
  Witness(const Graph& graph, Evaluator& evaluator) : graph_(graph), evaluator_(evaluator) {}

  std::vector<std::string> lines() && { return std::move(lines_); }

  void tell(const Code& code, Frame frame, std::size_t depth) {
    if (lines_.size() == kMostLines) return;
    const Term value = evaluator_.evaluate(code, frame);
    const std::string text = flattened(code.text);
    const std::string answer = shown(graph_, value);
    if (text.empty() || text == answer) return;
    const std::string line = concat(text, " is ", answer, particulars(value));
    if (!told_.insert(line).second) return;
    lines_.push_back(std::string(2 * depth, ' ') + line);

    if (code.form == Code::Form::comprehension || code.form == Code::Form::fold ||
        code.form == Code::Form::test) {
      tell(code.steps.front().code, frame, depth + 1);
      return;
    }
    List arguments;
    for (const Code* operand : evaluated(code, frame)) {
      tell(*operand, frame, depth + 1);
      arguments.push_back(evaluator_.evaluate(*operand, frame));
    }
    if (code.form == Code::Form::function && (value.is<bool>() || value.is<Unknown>())) {
      arguments.resize(code.function->frame_size);
      const Code& body = code.function->body;
      const auto tell_result = [&] {
        const Code& result = body.form == Code::Form::let ? body.operands[0] : body;
        tell(value == Term(true) ? result : culprit(result, evaluator_, arguments), arguments,
             depth + 1);
        return Outcome::yes;
      };
      evaluator_.search(body.form == Code::Form::let ? body.steps : std::span<const Step>(),
                        arguments, tell_result);
    }
  }

 private:
  /// The operands that the evaluator looks at. It may be a fault to evaluate the others.
  std::vector<const Code*> evaluated(const Code& code, Frame frame) {
    const auto value = [&](std::size_t i) { return evaluator_.evaluate(code.operands[i], frame); };
    if (code.form == Code::Form::conditional) {
      if (value(1).is<Unknown>()) return {&code.operands[1]};
      return {&code.operands[1], &code.operands[value(1) == Term(true) ? 0 : 2]};
    }
    const auto settles = [&](std::size_t i) {
      return (code.form == Code::Form::both && value(i) == Term(false)) ||
             (code.form == Code::Form::either && value(i) == Term(true)) ||
             (code.form == Code::Form::builtin && !code.builtin->takes_unknown &&
              value(i).is<Unknown>());
    };
    std::vector<const Code*> operands;
    for (std::size_t i = 0; i < code.operands.size(); ++i) {
      operands.push_back(&code.operands[i]);
      if (settles(i)) break;
    }
    return operands;
  }

  std::string particulars(const Term& term) const {
    const auto* value = term.get<ValueId>();
    if (value == nullptr) return {};
    const auto uses = static_cast<std::size_t>(
        std::ranges::distance(graph_.uses(*value) | std::views::take(kMostUses)));
    return concat(" : ", to_string(graph_.type(*value)), ", with ",
                  uses == kMostUses ? "at least " : "", counted(uses, "use"));
  }

  const Graph& graph_;
  Evaluator& evaluator_;
  std::vector<std::string> lines_;
  std::set<std::string> told_;
};

}  // namespace

const Code& culprit(const Code& condition, Evaluator& evaluator, Frame frame) {
  const Code* part = &condition;
  while (part->form == Code::Form::both)
    part = &part->operands[evaluator.condition(part->operands[0], frame) == Outcome::yes ? 1 : 0];
  return *part;
}

std::vector<std::string> evidence(const Code& code, const Graph& graph, Evaluator& evaluator,
                                  Frame frame) {
  Witness witness(graph, evaluator);
  witness.tell(code, frame, 0);
  return std::move(witness).lines();
}

std::string shown(const Graph& graph, const Term& term) {
  if (term.is<Unknown>()) return "unknown";
  if (const auto* node = term.get<NodeId>()) return describe(graph, *node);
  if (const auto* use = term.get<UseId>()) return "the use in " + describe(graph, graph.user(*use));
  const auto* items = term.get<List>();
  if (items == nullptr) return to_string(term, graph.namer());
  const auto show = [&graph](const Term& item) { return shown(graph, item); };
  return concat("[", join(*items | std::views::take(kMostItems), ", ", show),
                items->size() > kMostItems ? concat(", … ", items->size(), " in all]") : "]");
}

}  // namespace regraft::impl
