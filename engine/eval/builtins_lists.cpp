// Functions on lists and strings.
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <charconv>
#include <cmath>

#include "eval/builtins.hpp"
#include "ir/text.hpp"

namespace regraft::impl {
namespace {

using namespace sort;

constexpr std::int64_t kLongestRange = 1'000'000;

/// A position in a list, counted from its end if negative. Nothing if it is symbolic.
std::optional<std::int64_t> position(const Call& call, std::size_t argument) {
  const Term index = known_size(call.graph(), call[argument]);
  if (index.is<Size>() || index.is<ValueId>()) return std::nullopt;
  if (!index.is<std::int64_t>()) throw Misuse("an integer", index, call.graph());
  return index.as<std::int64_t>() + (index.as<std::int64_t>() < 0 ? std::ssize(call.list(0)) : 0);
}

Term item(const List& items, std::int64_t index) {
  return index >= 0 && index < std::ssize(items) ? items[static_cast<std::size_t>(index)]
                                                 : Unknown();
}

Term index(const Call& call) {
  if (const auto* node = call[0].get<NodeId>()) {
    const std::array<Term, 2> on_results{result_list(call.graph(), *node), call[1]};
    return index(Call(call.context(), on_results));
  }
  return item(call.list(0), position(call, 1).value_or(-1));
}

Term slice(const Call& call) {
  const List& items = call.list(0);
  const auto from = call[1].is<None>() ? 0 : position(call, 1);
  const auto to = call[2].is<None>() ? std::ssize(items) : position(call, 2);
  if (!from || !to) return Unknown();
  const std::int64_t first = std::clamp<std::int64_t>(*from, 0, std::ssize(items));
  return List(items.begin() + first,
              items.begin() + std::clamp<std::int64_t>(*to, first, std::ssize(items)));
}

Term range(const Call& call) {
  if (call[0].is<Size>()) return Unknown();
  const auto* count = call[0].get<std::int64_t>();
  if (count == nullptr || *count > kLongestRange) {
    throw Misuse("an integer up to a million", call[0], call.graph());
  }
  List numbers;
  for (std::int64_t i = 0; i < *count; ++i) numbers.emplace_back(i);
  return numbers;
}

/// Combines the items of a list with one of the built-in signs.
Term fold(const Call& call, std::string_view sign, Term result) {
  const auto is_it = [sign](const Builtin& each) { return each.name == sign && each.arity() == 2; };
  const Builtin& combine = *std::ranges::find_if(arithmetic_builtins(), is_it);
  for (const Term& next : call.list(0)) {
    const std::array pair{result, next};
    result = combine.apply(Call(call.context(), pair));
  }
  return result;
}

Term to_int(const Call& call) {
  const std::string& text = call.text(0);
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? Term(number) : Unknown();
}

Term joined(const Call& call) {
  const auto text = [&call](const Term& item) {
    if (!item.is<std::string>()) throw Misuse("a list of strings", call[0], call.graph());
    call.spend(call.text(1).size());
    return item.as<std::string>();
  };
  return join(call.list(0), call.text(1), text);
}

Term first_or(const Call& call) {
  if (call[0].is<Unknown>()) return Unknown();
  return call.list(0).empty() ? call[1] : call.list(0).front();
}

Term last_or(const Call& call) {
  if (call[0].is<Unknown>()) return Unknown();
  return call.list(0).empty() ? call[1] : call.list(0).back();
}

/// The second argument, which says something of each item of the first.
const List& one_for_each(const Call& call) {
  if (call.list(1).size() == call.list(0).size()) return call.list(1);
  throw Misuse(concat("a list of ", counted(call.list(0).size(), "item")), call[1], call.graph());
}

Term groups(const Call& call) {
  boost::unordered_flat_map<Term, std::size_t> numbers;
  std::vector<List> all;
  for (std::size_t i = 0; const Term& key : one_for_each(call)) {
    if (key.is<Unknown>()) return Unknown();
    const auto [number, is_new] = numbers.try_emplace(key, all.size());
    (is_new ? all.emplace_back() : all[number->second]).push_back(call.list(0)[i++]);
  }
  return List(std::make_move_iterator(all.begin()), std::make_move_iterator(all.end()));
}

Term sorted(const Call& call) {
  std::vector<std::pair<std::vector<double>, std::size_t>> places;
  for (const Term& key : one_for_each(call)) {
    std::vector<double> numbers;
    for (const Term& part : key.is<List>() ? key.as<List>() : List{key}) {
      if (part.is<Unknown>() || part.is<Size>()) return Unknown();
      if (!part.is<std::int64_t>() && !part.is<double>())
        throw Misuse("numbers, or lists of them", key, call.graph());
      numbers.push_back(part.is<double>() ? part.as<double>()
                                          : static_cast<double>(part.as<std::int64_t>()));
      if (std::isnan(numbers.back())) return Unknown();
    }
    places.emplace_back(std::move(numbers), places.size());
  }
  std::ranges::sort(places);
  List items;
  for (const auto& place : places) items.push_back(call.list(0)[place.second]);
  return items;
}

/// Ends with the shortest list.
template <std::size_t Count>
Term zip(const Call& call) {
  List rows;
  for (std::size_t i = 0;; ++i) {
    List row;
    for (std::size_t column = 0; column < Count; ++column) {
      if (i == call.list(column).size()) return rows;
      row.push_back(call.list(column)[i]);
    }
    rows.emplace_back(std::move(row));
  }
}

Term runs(const Call& call) {
  std::vector<List> all;
  for (std::size_t i = 0; const Term& continues : one_for_each(call)) {
    if (truth(call.graph(), continues).is<Unknown>()) return Unknown();
    if (all.empty() || continues == Term(false)) all.emplace_back();
    all.back().push_back(call.list(0)[i++]);
  }
  return List(std::make_move_iterator(all.begin()), std::make_move_iterator(all.end()));
}

Term all(const Call& call) {
  Term result = true;
  for (const Term& next : call.list(0)) result = both(result, truth(call.graph(), next));
  return result;
}

Term any(const Call& call) {
  Term result = false;
  for (const Term& next : call.list(0)) result = either(result, truth(call.graph(), next));
  return result;
}

Term none(const Call& call) {
  const Term some = any(call);
  return some.is<bool>() ? Term(!some.as<bool>()) : some;
}

Term contains(const Call& call) {
  if (call[1].is<std::string>()) return call.text(1).find(call.text(0)) != std::string::npos;
  Term result = false;
  for (const Term& next : call.list(1)) result = either(result, equal(call.graph(), call[0], next));
  return result;
}

Term split(const Call& call) {
  List parts;
  const std::string& text = call.text(0);
  for (std::size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find_first_of(call.text(1), start), text.size());
    if (end > start) parts.emplace_back(text.substr(start, end - start));
  }
  return parts;
}

Term size_in_units(const Call& call) {
  if (call[0].is<Size>()) return Unknown();
  if (!call[0].is<std::int64_t>()) throw Misuse("an integer", call[0], call.graph());
  return size_text(call[0].as<std::int64_t>());
}

constexpr Builtin peeking(Builtin builtin) {
  builtin.peeks = true;
  return builtin;
}

constexpr std::array kBuiltins = std::to_array<Builtin>({
    peeking({"[]", {kList | kNode, kNumeric}, kAny, index}),
    peeking({"[:]", {kList, kNumeric | kNone, kNumeric | kNone}, kList, slice}),
    {"in", {kAny, kList | kText}, kTruth, contains},
    peeking({"len", {kList}, kNumber, [](const Call& c) { return Term(std::ssize(c.list(0))); }}),
    peeking({"first", {kList}, kAny, [](const Call& c) { return item(c.list(0), 0); }}),
    peeking({"last",
             {kList},
             kAny,
             [](const Call& c) { return item(c.list(0), std::ssize(c.list(0)) - 1); }}),
    peeking({"first", {kList, kAny}, kAny, first_or, true}),
    peeking({"last", {kList, kAny}, kAny, last_or, true}),
    {"groups", {kList, kList}, kList, groups},
    {"sorted", {kList, kList}, kList, sorted},
    {"runs", {kList, kList}, kList, runs},
    {"zip", {kList, kList}, kList, zip<2>},
    {"zip", {kList, kList, kList}, kList, zip<3>},
    {"reversed",
     {kList},
     kList,
     [](const Call& c) { return Term(List(c.list(0).rbegin(), c.list(0).rend())); }},
    {"range", {kNumber}, kList, range},
    {"sum", {kList}, kNumber, [](const Call& c) { return fold(c, "+", 0); }},
    {"product", {kList}, kNumber, [](const Call& c) { return fold(c, "*", 1); }},
    {"all", {kList}, kTruth, all},
    {"any", {kList}, kTruth, any},
    {"none", {kList}, kTruth, none},
    {"matches",
     {kText, kText},
     kTruth,
     [](const Call& c) { return Term(fnmatch(c.text(1).c_str(), c.text(0).c_str(), 0) == 0); }},
    {"split", {kText, kText}, kList, split},
    {"to_int", {kText}, kNumber, to_int},
    {"join", {kList, kText}, kText, joined},
    {"size_text", {kNumber}, kText, size_in_units},
    {"text",
     {kAny},
     kText,
     [](const Call&
            c) { return c[0].is<std::string>() ? c[0] : to_string(c[0], c.graph().namer()); }},
});

}  // namespace

std::span<const Builtin> list_builtins() { return kBuiltins; }

}  // namespace regraft::impl
