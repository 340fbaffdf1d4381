#include "ops/literals.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string_view>
#include <utility>

#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

template <class T>
using Named = std::pair<std::string_view, T>;

constexpr std::array kDtypes = std::to_array<Named<at::ScalarType>>({
    {"bool", at::kBool},
    {"u8", at::kByte},
    {"u16", at::kUInt16},
    {"u32", at::kUInt32},
    {"u64", at::kUInt64},
    {"i8", at::kChar},
    {"i16", at::kShort},
    {"i32", at::kInt},
    {"i64", at::kLong},
    {"f8e4m3", at::kFloat8_e4m3fn},
    {"f8e5m2", at::kFloat8_e5m2},
    {"f16", at::kHalf},
    {"bf16", at::kBFloat16},
    {"f32", at::kFloat},
    {"f64", at::kDouble},
    {"c64", at::kComplexFloat},
    {"c128", at::kComplexDouble},
});

constexpr std::array kFormats = std::to_array<Named<at::MemoryFormat>>({
    {"contiguous_format", at::MemoryFormat::Contiguous},
    {"preserve_format", at::MemoryFormat::Preserve},
    {"channels_last", at::MemoryFormat::ChannelsLast},
    {"channels_last_3d", at::MemoryFormat::ChannelsLast3d},
});

Error foreign(const Term& literal) {
  return Error({.message = concat("the runtime has no meaning for ", to_string(literal))});
}

c10::IValue from_word(const Word& word) {
  for (const auto& [name, dtype] : kDtypes) {
    if (name == word.name) return dtype;
  }
  for (const auto& [name, format] : kFormats) {
    if (name == word.name) return format;
  }
  if (word.name == "strided") return at::kStrided;
  if (word.name == "cpu" || word.name == "meta" || word.name.starts_with("cuda")) {
    return c10::Device(word.name);
  }
  throw foreign(word);
}

std::string dtype_name(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype, &Named<at::ScalarType>::second);
  return found == kDtypes.end() ? c10::toString(dtype) : std::string(found->first);
}

std::vector<std::int64_t> integers(const List& sizes) {
  std::vector<std::int64_t> all;
  for (const Term& size : sizes) {
    if (!size.is<std::int64_t>()) throw foreign(size);
    all.push_back(size.as<std::int64_t>());
  }
  return all;
}

bool tensor_matches(const at::Tensor& tensor, const TensorType& type) {
  const auto size_matches = [](std::int64_t actual, const Term& size) {
    return !size.is<std::int64_t>() || size.as<std::int64_t>() == actual;
  };
  return dtype_name(tensor.scalar_type()) == type.dtype &&
         std::ranges::equal(tensor.sizes(), type.shape, size_matches);
}

}  // namespace

c10::IValue to_ivalue(const Term& literal) {
  if (literal.is<None>()) return {};
  if (const auto* flag = literal.get<bool>()) return *flag;
  if (const auto* whole = literal.get<std::int64_t>()) return *whole;
  if (const auto* real = literal.get<double>()) return *real;
  if (const auto* text = literal.get<std::string>()) return *text;
  if (const auto* word = literal.get<Word>()) return from_word(*word);
  if (!literal.is<List>()) throw foreign(literal);
  c10::impl::GenericList items(c10::AnyType::get());
  for (const Term& item : literal.as<List>()) items.push_back(to_ivalue(item));
  return items;
}

namespace {

bool fits(const Term& element, at::ScalarType dtype) {
  if (!at::isIntegralType(dtype, false) || element.is<bool>()) return true;
  const double number = to_ivalue(element).toScalar().toDouble();
  const int bits = 8 * static_cast<int>(at::elementSize(dtype));
  const double least = at::isSignedType(dtype) ? -std::ldexp(1.0, bits - 1) : 0;
  // The largest of 64 bits rounds up to the next power of two.
  return number == std::floor(number) && number >= least &&
         number <= least + std::ldexp(1.0, bits) - 1;
}

}  // namespace

c10::IValue make_constant(const Term& elements, const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return to_ivalue(elements);
  const List& items = elements.as<List>();
  const at::Tensor flat =
      at::empty({std::ssize(items)}, to_ivalue(Word{tensor->dtype}).toScalarType());
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (!fits(items[i], flat.scalar_type()))
      throw Error({.message = concat("a constant of the type ", tensor->dtype, " cannot hold ",
                                     to_string(items[i]))});
    flat.select(0, static_cast<std::int64_t>(i)).fill_(to_ivalue(items[i]).toScalar());
  }
  const at::Tensor dense = flat.view(integers(tensor->shape)).to(c10::Device(tensor->device));
  const auto* strides = tensor->strides.get<List>();
  return strides == nullptr ? dense : copy_with_strides(dense, integers(*strides));
}

at::Tensor make_zeros(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) throw foreign(type);
  const auto options =
      at::dtype(to_ivalue(Word{tensor->dtype}).toScalarType()).device(c10::Device(tensor->device));
  return at::empty(integers(tensor->shape), options).zero_();
}

at::Tensor copy_with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options());
  at::Tensor target = copy;
  at::Tensor source = tensor;
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (copy.stride(d) != 0) continue;
    target = target.slice(d, 0, 1);
    source = source.slice(d, 0, 1);
  }
  target.copy_(source);
  return copy;
}

std::vector<std::int64_t> memory_order(const Term& type) {
  static constexpr std::int64_t kAnySize = 64;
  const auto* tensor = type.get<TensorType>();
  if (tensor == nullptr) return {};
  std::vector<std::int64_t> order(tensor->shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (const auto* strides = tensor->strides.get<List>()) {
    std::ranges::stable_sort(order, std::greater(), [strides](std::int64_t dim) {
      return size_of((*strides)[dim]).evaluate([](const std::string&) {
        return std::optional(kAnySize);
      });
    });
  }
  return order;
}

std::optional<std::string> mismatch(const c10::IValue& value, const Term& type) {
  if (type.is<None>()) return std::nullopt;  // never read
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (type.is<TensorType>() && tensor_matches(tensor, type.as<TensorType>())) return std::nullopt;
    return concat(dtype_name(tensor.scalar_type()), "[", join(tensor.sizes()), "]");
  }
  std::string actual = value.isInt()      ? "int"
                       : value.isDouble() ? "float"
                       : value.isBool()   ? "bool"
                                          : "none";
  if (type.is<Word>() && type.as<Word>().name == actual) return std::nullopt;
  return actual;
}

}  // namespace regraft::impl::runtime
