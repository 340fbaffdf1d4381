#include "edit/naming.hpp"

#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

/// The part between the dialect and the overload.
std::string_view short_name(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  op = op.substr(0, op.find('.'));
  while (op.size() > 1 && op.starts_with('_')) op.remove_prefix(1);
  return op;
}

}  // namespace

void Naming::name(ValueId value, std::string_view word, ValueId source) {
  const NodeId node = graph_.definition(value);
  if (auto operands = graph_.operands(node); !source && !operands.empty()) {
    source = graph_.value(operands.front());
  }
  const std::string_view prefix = source ? stem(source) : "";
  const std::string wanted = concat(prefix, prefix.empty() ? "" : "_",
                                    word.empty() ? short_name(graph_.op(node).name) : word);
  std::string chosen = wanted;
  while (graph_.find_value(chosen)) chosen = concat(wanted, "_", ++repeats_[wanted] + 1);
  if (!prefix.empty()) stem_lengths_.emplace(chosen, prefix.size());
  graph_.set_name(value, chosen);
}

std::string_view Naming::stem(ValueId value) const {
  const std::string_view name = graph_.name(value);
  const auto made = stem_lengths_.find(std::string(name));
  return made == stem_lengths_.end() ? name : name.substr(0, made->second);
}

}  // namespace regraft::impl
