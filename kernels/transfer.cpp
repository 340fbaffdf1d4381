#include "kernels/transfer.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/cpu_loops.hpp"

namespace regraft::kernels {
namespace {

/// Some elements of a contiguous tensor.
struct Run {
  const at::Tensor& tensor;
  std::int64_t start;

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) +
                                (start * tensor.element_size()));
  }
  at::Tensor view(std::int64_t count) const { return tensor.view(-1).narrow(0, start, count); }
  bool holds(at::ScalarType dtype) const {
    return tensor.is_cpu() && tensor.scalar_type() == dtype;
  }
};

void copy(Run to, Run from, std::int64_t count) {
  if (count == 0) return;
  const auto length = static_cast<std::size_t>(count);
  if (to.tensor.is_cpu() && from.holds(to.tensor.scalar_type())) {
    std::memcpy(to.data<char>(), from.data<char>(), length * to.tensor.itemsize());
  } else if (to.holds(at::kBFloat16) && from.holds(at::kFloat)) {
    convert(to.data<Bfloat16>(), from.data<float>(), length);
  } else if (to.holds(at::kFloat) && from.holds(at::kBFloat16)) {
    convert(to.data<float>(), from.data<Bfloat16>(), length);
  } else {
    to.view(count).copy_(from.view(count));
  }
}

/// How many of the `size` elements of a part are no padding.
std::int64_t filled(const at::Tensor& tensor, std::int64_t part, std::int64_t size) {
  return std::clamp<std::int64_t>(tensor.numel() - (part * size), 0, size);
}

template <class To, class From>
void sum_as(const at::Tensor& out, at::TensorList parts, std::int64_t divisor) {
  std::vector<const From*> pointers;
  for (const at::Tensor& part : parts)
    pointers.push_back(static_cast<const From*>(part.data_ptr()));
  sum(static_cast<To*>(out.data_ptr()), pointers, static_cast<std::size_t>(out.numel()),
      static_cast<float>(divisor));
}

}  // namespace

std::int64_t part_size(const at::Tensor& tensor, std::int64_t parts) {
  if (parts == 1 || tensor.numel() == 0) return tensor.numel();
  return (tensor.size(0) + parts - 1) / parts * (tensor.numel() / tensor.size(0));
}

void pack(const at::Tensor& buffer, at::TensorList tensors) {
  std::int64_t column = 0;
  for (const at::Tensor& given : tensors) {
    const std::int64_t size = part_size(given, buffer.size(0));
    const at::Tensor tensor = given.resolve_conj().resolve_neg().contiguous();
    for (std::int64_t part = 0; part < buffer.size(0); ++part) {
      const std::int64_t start = (part * buffer.size(1)) + column;
      const std::int64_t count = filled(tensor, part, size);
      copy({buffer, start}, {tensor, part * size}, count);
      if (count < size) Run{buffer, start + count}.view(size - count).zero_();
    }
    column += size;
  }
}

void unpack(at::TensorList tensors, at::IntArrayRef sizes, const at::Tensor& buffer) {
  std::int64_t column = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (std::int64_t part = 0; part < buffer.size(0); ++part) {
      copy({tensors[i], part * sizes[i]}, {buffer, (part * buffer.size(1)) + column},
           filled(tensors[i], part, sizes[i]));
    }
    column += sizes[i];
  }
}

void sum(const at::Tensor& out, at::TensorList parts, std::int64_t divisor) {
  const Run to{out, 0};
  const Run from{parts[0], 0};
  if (to.holds(at::kFloat) && from.holds(at::kFloat)) {
    sum_as<float, float>(out, parts, divisor);
  } else if (to.holds(at::kFloat) && from.holds(at::kBFloat16)) {
    sum_as<float, Bfloat16>(out, parts, divisor);
  } else if (to.holds(at::kBFloat16) && from.holds(at::kBFloat16)) {
    sum_as<Bfloat16, Bfloat16>(out, parts, divisor);
  } else {
    const at::Tensor flat = out.view(-1);
    if (flat.data_ptr() != parts[0].data_ptr()) flat.copy_(parts[0]);
    for (const at::Tensor& part : parts.slice(1)) flat.add_(part);
    if (divisor != 1) flat.div_(divisor);
  }
}

}  // namespace regraft::kernels
