// Names for new values. A name derives from the value's operands, never from a counter over the
// graph, so an unrelated node does not change it and diffs stay small.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <string>
#include <string_view>

#include "ir/graph.hpp"

namespace regraft::impl {

class Naming {
 public:
  explicit Naming(Graph& graph) : graph_(graph) {}

  /// Names `value` STEM_WORD. The stem is that of `source`, else of the first operand. The word is
  /// `word`, else the operator's own name.
  void name(ValueId value, std::string_view word, ValueId source);

 private:
  std::string_view stem(ValueId value) const;

  Graph& graph_;
  /// The length of the stem in each name that was made here, so that names do not keep growing.
  boost::unordered_flat_map<std::string, std::size_t> stem_lengths_;
  boost::unordered_flat_map<std::string, std::size_t> repeats_;
};

}  // namespace regraft::impl
