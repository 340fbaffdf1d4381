// Where a rewritten step first departs from the original. This decides no verdict: it only says
// which node to name once a result is found to differ.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "edit/record.hpp"
#include "proof/domain.hpp"

namespace regraft::impl::proof {

/// A node of one stage's program.
struct Site {
  std::size_t stage = 0;
  Place place = {};
};

struct Doubt {
  Site site;
  std::string cause;
  /// Earlier doubts have lower numbers.
  std::size_t number = 0;
};

/// A value's placement, with the trail that leads to it.
struct Traced {
  Placed placed;
  /// The first departure on the way, unless a later value was the original's again.
  std::shared_ptr<const Doubt> doubt = {};
  /// The last node on the way that added up the ranks' tensors, or scaled such a sum.
  std::optional<Site> reduced = {};

  /// Takes in the trail of an operand.
  void follow(const Traced& operand);
};

class Suspects {
 public:
  explicit Suspects(Domain& domain) : domain_(domain) {}

  /// `name` is how messages name the original's value.
  void note_original(const Placed& value, std::string name);
  /// The terms so far were the original's.
  void close() { originals_ = domain_.terms.size(); }
  bool closed() const { return originals_ != 0; }

  /// Clears or raises the value's doubt. `operands` says how the node's operands are placed.
  void examine(Traced& value, Site site, const std::function<std::string()>& operands);

  /// As in "is divided along tp", or nothing for a whole value.
  std::string describe(const Placed& value) const;
  /// As in "3/4", if that is the ratio.
  std::optional<std::string> ratio(const Scale& a, const Scale& b) const;

 private:
  struct Original {
    View view;
    std::string name;
  };

  bool is_new(TermId term) const;

  Domain& domain_;
  boost::unordered_flat_map<TermId, std::vector<Original>> by_term_;
  std::size_t originals_ = 0;
  std::size_t doubts_ = 0;
};

}  // namespace regraft::impl::proof
