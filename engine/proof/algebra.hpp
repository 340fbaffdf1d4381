// Normal forms for what is computed element by element.
//
// The operands' layouts are cut to common digits, which are then sorted by their strides. The new
// term is numbered by the sorted digits alone. So it is the same term however the operands were
// reshaped or transposed, and whichever of their digits the ranks have divided.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <vector>

#include "proof/terms.hpp"

namespace regraft::impl::proof {

/// The operands must have equally many elements. An operation gives nothing if their layouts have
/// no common digits, which dense ones always have.
class Algebra {
 public:
  struct Factor {
    View view;
    std::int64_t exponent = 1;
  };

  explicit Algebra(Terms& terms) : terms_(terms) {}

  std::optional<View> sum(const std::vector<View>& addends);
  std::optional<View> product(const std::vector<Factor>& factors);
  /// `function` stands for the operator and its other arguments.
  std::optional<View> apply(TermId function, const std::vector<View>& operands);
  /// The sum over the ranks of those axes of the mesh.
  View total(const View& view, AxisSet axes, const Mesh& mesh);

 private:
  /// An operand, with its stride for each common digit.
  struct Column {
    Scale scale;
    TermId term;
    std::int64_t exponent;
    std::vector<Extent> strides;
  };
  struct Table {
    Layout::Digits digits;
    std::vector<Column> columns;
  };
  struct Total {
    View addend;
    AxisSet axes;
  };

  static std::optional<Table> aligned(const std::vector<Factor>& operands);
  /// The term for the table, whose key starts as given.
  View intern(Key key, const Table& table, AxisSet varies = 0);
  /// The operands of a sum or a product, as the view sees them. Any other view is its own.
  std::vector<Factor> opened(const View& view, Form form) const;
  View total_of_addend(const View& view, AxisSet axes, const Mesh& mesh);

  Terms& terms_;
  boost::unordered_flat_map<TermId, Table> tables_;
  boost::unordered_flat_map<TermId, Total> totals_;
};

}  // namespace regraft::impl::proof
