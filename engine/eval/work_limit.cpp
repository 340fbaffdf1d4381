#include "eval/work_limit.hpp"

#include <algorithm>

#include "eval/program.hpp"
#include "ir/text.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kBaseSteps = 50'000'000;
constexpr std::size_t kStepsPerNode = 200'000;
constexpr std::size_t kBaseNodes = 100'000;
constexpr std::size_t kNodesPerNode = 100;
constexpr Bulk kLargestTag{.parts = 100'000, .depth = 100};

/// Storing and checking an argument of a new node, or a tag, takes about so many steps.
constexpr std::size_t kStepsPerSlot = 10;

constexpr std::string_view kEndlessHint =
    "a rule whose result matches again needs a condition or 'once'";

void measure(const Term& term, std::size_t depth, std::size_t most, Bulk& bulk) {
  ++bulk.parts;
  if (term.identity() == nullptr) return;
  const List* items = term.get<List>();
  if (const auto* text = term.get<std::string>()) bulk.parts += text->size();
  if (const auto* word = term.get<Word>()) items = &word->parameters;
  if (const auto* type = term.get<TensorType>()) items = &type->shape;
  if (items == nullptr) return;
  bulk.depth = std::max(bulk.depth, depth + 1);
  for (const Term& item : *items) {
    if (bulk.parts > most) return;
    measure(item, depth + 1, most, bulk);
  }
}

}  // namespace

Bulk bulk_of(const Term& term, std::size_t most) {
  Bulk bulk;
  measure(term, 0, most, bulk);
  return bulk;
}

WorkLimit::WorkLimit(const Graph& graph)
    : graph_(graph),
      most_steps_(kBaseSteps + (kStepsPerNode * graph.size())),
      most_nodes_(kBaseNodes + (kNodesPerNode * graph.size())) {}

void WorkLimit::add_node(NodeId node) {
  spend(kStepsPerSlot * (1 + graph_.slots(node).size()));
  if (graph_.size() <= most_nodes_ || rule_ == nullptr) return;
  throw Fault(rule_->where,
              concat("rule '", rule_->name, "' makes the graph grow past ", most_nodes_, " nodes"),
              std::string(kEndlessHint));
}

void WorkLimit::add_tag(const Tags& tags, std::string_view name, const Term& value) {
  const auto fail = [this](const auto&... what) {
    throw Fault(rule_->where, concat("rule '", rule_->name, "' ", what...),
                std::string(kEndlessHint));
  };
  const Bulk bulk = bulk_of(value, kLargestTag.parts);
  if (bulk.parts > kLargestTag.parts)
    fail("gives the tag '", name, "' over ", kLargestTag.parts, " items and characters");
  if (bulk.depth > kLargestTag.depth)
    fail("nests the tag '", name, "' over ", kLargestTag.depth, " deep");
  if (tags.entries().size() > Tags::kMost) {
    throw Fault(rule_->where,
                concat("rule '", rule_->name, "' gives a node over ", Tags::kMost, " tags"));
  }
  // The graph hashes all of a node's tags to store them.
  spend((kStepsPerSlot * tags.entries().size()) + bulk_of(tags.term(), most_steps_).parts);
}

void WorkLimit::overspent() const {
  if (rule_ == nullptr) return;  // an analysis that no rule has asked for
  throw Fault(rule_->where,
              concat("rewriting is doing too much work: rule '", rule_->name,
                     "' is still busy after ", most_steps_, " steps in all"),
              concat(kEndlessHint, ", and a long search should end with 'while'"));
}

}  // namespace regraft::impl
