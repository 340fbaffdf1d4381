// Calls any operator that PyTorch's dispatcher has, boxed.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "ir/text.hpp"
#include "ops/kernel.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

/// "aten.add.Tensor" is the overload "Tensor" of "aten::add".
c10::OperatorName dispatcher_name(const std::string& op) {
  const std::size_t first = op.find('.');
  const std::size_t second = op.find('.', first + 1);
  return {op.substr(0, first) + "::" + op.substr(first + 1, second - first - 1),
          second == std::string::npos ? "" : op.substr(second + 1)};
}

/// Gives a value the exact form that a boxed call needs for `type`.
void conform(c10::IValue& value, const c10::Type& type) {
  if (value.isNone()) {
    // Where a schema has a plain Tensor that may be absent, its kernel takes an undefined one.
    if (type.kind() == c10::TypeKind::TensorType) value = at::Tensor();
    return;
  }
  if (const auto* optional = type.castRaw<c10::OptionalType>()) {
    conform(value, *optional->getElementType());
  } else if (const auto* list = type.castRaw<c10::ListType>(); list != nullptr && value.isList()) {
    c10::impl::GenericList typed(list->getElementType());
    typed.reserve(value.toListRef().size());
    for (c10::IValue item : value.toListRef()) {
      conform(item, *list->getElementType());
      typed.push_back(std::move(item));
    }
    value = typed;
  } else if (type.kind() == c10::TypeKind::TensorType && !value.isTensor()) {
    // As a wrapped number it takes no part in type promotion, so f32 * 2.0 stays f32.
    value = at::native::wrapped_scalar_tensor(value.toScalar());
  } else if (type.kind() == c10::TypeKind::FloatType && value.isInt()) {
    value = static_cast<double>(value.toInt());
  }
}

}  // namespace

Kernel dispatcher_kernel(const Operator& op) {
  const auto handle = c10::Dispatcher::singleton().findSchema(dispatcher_name(op.name));
  if (!handle) return {};
  const auto& formal = handle->schema().arguments();
  const auto mutable_alike = [](const Parameter& declared, const c10::Argument& real) {
    return declared.kind.written || real.alias_info() == nullptr || !real.alias_info()->isWrite();
  };
  if (!std::ranges::equal(op.parameters, formal, mutable_alike)) {
    throw Error({.message = concat("the declaration ", to_string(op), " does not fit PyTorch's ",
                                   c10::toString(handle->schema()))});
  }
  return [handle = *handle](Context& /*context*/, Stack& stack) {
    const auto& arguments = handle.schema().arguments();
    for (std::size_t i = 0; i < stack.size(); ++i) conform(stack[i], *arguments[i].type());
    handle.callBoxed(stack);
  };
}

}  // namespace regraft::impl::runtime
