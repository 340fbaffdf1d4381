#include "ir/term.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <boost/container_hash/hash.hpp>
#include <charconv>
#include <cmath>
#include <utility>

#include "ir/text.hpp"

namespace regraft::impl {
namespace {

bool same_float(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

void print_float(std::string& out, double number) {
  std::array<char, 32> buffer{};
  const double shown = std::isnan(number) ? std::fabs(number) : number;
  const std::string_view text(
      buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), shown).ptr);
  out += text;
  if (text.find_first_not_of("-0123456789") == std::string_view::npos) out += ".0";
}

void print_string(std::string& out, std::string_view text) {
  out += '"';
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') {
      out += {'\\', letter};
    } else if (code < 0x20 || code == 0x7f) {
      out += printable({&letter, 1});
    } else {
      out += letter;
    }
  }
  out += '"';
}

void print_items(std::string& out, char open, const List& items, char close,
                 const ValueNamer& name) {
  out += open;
  for (const Term& item : items) {
    if (&item != items.data()) out += ", ";
    print(out, item, name);
  }
  out += close;
}

void print_tensor(std::string& out, const TensorType& type) {
  out += type.dtype;
  print_items(out, '[', type.shape, ']', {});
  if (type.device != kDefaultDevice) out += '@' + type.device;
  if (type.strides.is<None>()) return;
  out += " strides";
  print(out, type.strides);
}

}  // namespace

template <class T>
void Term::own(T content) {
  auto shared = std::make_shared<const T>(std::move(content));
  data_ = shared.get();
  owner_ = std::move(shared);
}

Term::Term(std::string text) { own(std::move(text)); }
Term::Term(Word word) { own(std::move(word)); }
Term::Term(GraphName name) { own(std::move(name)); }
Term::Term(List items) { own(std::move(items)); }
Term::Term(TensorType type) { own(std::move(type)); }

Term::Term(Size size) {
  if (const auto constant = size.constant()) {
    data_ = *constant;
  } else {
    own(std::move(size));
  }
}

bool Term::equal_content(const Term& other) const {
  return std::visit(
      [&other]<class T>(const T& left) {
        const T& right = std::get<T>(other.data_);
        if constexpr (std::is_pointer_v<T>) {
          return left == right || *left == *right;
        } else if constexpr (std::same_as<T, double>) {
          return same_float(left, right);
        } else {
          return left == right;
        }
      },
      data_);
}

std::size_t hash_value(const Term& term) {
  std::size_t seed = term.data_.index();
  const auto mix = [&seed](const auto&... parts) { (boost::hash_combine(seed, parts), ...); };
  if (const auto* number = term.get<std::int64_t>()) mix(*number);
  if (const auto* number = term.get<double>(); number && !std::isnan(*number)) mix(*number);
  if (const auto* value = term.get<ValueId>()) mix(*value);
  if (const auto* text = term.get<std::string>()) mix(*text);
  if (const auto* word = term.get<Word>()) mix(word->name, word->parameters);
  if (const auto* graph = term.get<GraphName>()) mix(graph->name);
  if (const auto* items = term.get<List>()) mix(*items);
  if (const auto* type = term.get<TensorType>()) mix(type->dtype, type->shape, type->strides);
  if (const auto* size = term.get<Size>()) mix(size->text());
  return seed;
}

std::optional<Size> to_size(const Term& term) {
  if (const auto* number = term.get<std::int64_t>()) return Size(*number);
  if (const auto* size = term.get<Size>()) return *size;
  return std::nullopt;
}

Size size_of(const Term& term) { return to_size(term).value_or(Size()); }

bool has_fixed_shape(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  return tensor != nullptr && std::ranges::none_of(tensor->shape, &Term::is<Size>);
}

bool is_number_type(const Term& type) {
  const auto* word = type.get<Word>();
  return word != nullptr && (word->name == "int" || word->name == "float" || word->name == "bool");
}

bool holds_values(const Term& term) {
  const auto* items = term.get<List>();
  return term.is<ValueId>() || (items != nullptr && std::ranges::any_of(*items, holds_values));
}

Term with_values_replaced(const Term& term, const std::function<ValueId(ValueId)>& replacement) {
  if (const auto* value = term.get<ValueId>()) return replacement(*value);
  if (!holds_values(term)) return term;
  List all;
  for (const Term& item : term.as<List>()) all.push_back(with_values_replaced(item, replacement));
  return all;
}

bool same_type(const Term& a, const Term& b) {
  const auto* left = a.get<TensorType>();
  const auto* right = b.get<TensorType>();
  if (left == nullptr || right == nullptr) return a == b;
  return left == right || (left->dtype == right->dtype && left->shape == right->shape &&
                           left->device == right->device);
}

void print(std::string& out, const Term& term, const ValueNamer& name) {
  if (const auto* value = term.get<ValueId>()) {
    out += '%';
    out += name ? name(*value) : "value";
  } else if (const auto* number = term.get<std::int64_t>()) {
    append(out, *number);
  } else if (const auto* type = term.get<TensorType>()) {
    print_tensor(out, *type);
  } else if (const auto* items = term.get<List>()) {
    print_items(out, '[', *items, ']', name);
  } else if (const auto* truth = term.get<bool>()) {
    out += *truth ? "true" : "false";
  } else if (const auto* real = term.get<double>()) {
    print_float(out, *real);
  } else if (const auto* text = term.get<std::string>()) {
    print_string(out, *text);
  } else if (term.is<Word>() && term.as<Word>().name == kUnranked) {
    print(out, term.as<Word>().parameters[0]);
    out += "[*]";
  } else if (const auto* word = term.get<Word>()) {
    out += word->name;
    if (!word->parameters.empty()) print_items(out, '<', word->parameters, '>', name);
  } else if (const auto* graph = term.get<GraphName>()) {
    out += '@' + graph->name;
  } else if (const auto* size = term.get<Size>()) {
    out += size->text();
  } else if (term.is<NodeId>() || term.is<UseId>()) {
    out += term.is<NodeId>() ? "a node" : "a use";
  } else {
    out += term.is<None>() ? "none" : "?";
  }
}

std::string to_string(const Term& term, const ValueNamer& name) {
  std::string out;
  print(out, term, name);
  return out;
}

}  // namespace regraft::impl
