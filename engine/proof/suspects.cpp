#include "proof/suspects.hpp"

#include <algorithm>

namespace regraft::impl::proof {

void Traced::follow(const Traced& operand) {
  if (operand.doubt && (!doubt || operand.doubt->number < doubt->number)) doubt = operand.doubt;
  if (operand.reduced && operand.placed.view.term == placed.view.term) reduced = operand.reduced;
}

void Suspects::note_original(const Placed& value, std::string name) {
  std::vector<Original>& known = by_term_[value.view.term];
  if (std::ranges::find(known, value.view, &Original::view) == known.end())
    known.push_back({value.view, std::move(name)});
}

bool Suspects::is_new(TermId term) const {
  const Form form = domain_.terms.form(term);
  return term >= originals_ && form != Form::constant && form != Form::total &&
         form != Form::gathered;
}

void Suspects::examine(Traced& value, Site site, const std::function<std::string()>& operands) {
  const View& view = value.placed.view;
  const auto raise = [&](std::string cause) {
    if (!value.doubt)
      value.doubt = std::make_shared<Doubt>(Doubt{site, std::move(cause), doubts_++});
  };
  if (is_new(view.term) ||
      std::ranges::any_of(view.scale.powers, [this](Scale::Power x) { return is_new(x.first); })) {
    if (!value.doubt) raise("the original is not known to compute this value" + operands());
    return;
  }
  const auto found = by_term_.find(view.term);
  if (found == by_term_.end()) return;
  const bool scalar = view.term <= kOnes;
  const auto lies_alike = [&](const Original& x) {
    return scalar || value.placed.divided() != 0 || x.view.layout == view.layout;
  };
  const Original* multiple = nullptr;
  bool alike = false;
  for (const Original& original : found->second | std::views::filter(lies_alike)) {
    if (original.view.scale == view.scale) return value.doubt.reset();
    alike = true;
    const bool is_number = scalar && domain_.terms.fraction(view.scale);
    if (multiple == nullptr && !is_number && ratio(view.scale, original.view.scale))
      multiple = &original;
  }
  if (multiple != nullptr) {
    raise(concat("it is ", *ratio(view.scale, multiple->view.scale), " times the original's ",
                 multiple->name));
  } else if (!alike) {
    raise(concat("it has the elements of the original's ", found->second.front().name,
                 " in other places"));
  } else if (!scalar) {
    value.doubt.reset();  // backward may run before its tangent is known
  }
}

std::string Suspects::describe(const Placed& value) const {
  std::vector<std::string> ways;
  if (value.divided() != 0) ways.push_back("divided along " + domain_.mesh.text(value.divided()));
  if (value.partial != 0)
    ways.push_back("one term of a sum over " + domain_.mesh.text(value.partial));
  return ways.empty() ? "" : "is " + join(ways, ", and ");
}

std::optional<std::string> Suspects::ratio(const Scale& a, const Scale& b) const {
  const auto fraction = domain_.terms.fraction(a / b);
  if (!fraction) return std::nullopt;
  return concat(fraction->numerator,
                fraction->denominator == 1 ? "" : concat("/", fraction->denominator));
}

}  // namespace regraft::impl::proof
