#include "kernels/operators.hpp"

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <algorithm>
#include <tuple>

#include "kernels/composed.hpp"
#include "kernels/launch.hpp"
#include "kernels/transfer.hpp"

namespace regraft::impl::kernels {
namespace {

using at::Tensor;

/// The element of tensors that must all have it, on one device.
Element common_element(const char* op, at::TensorList tensors) {
  const Tensor& first = tensors[0];
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.dim() > 0, op, " takes tensors with dimensions");
    TORCH_CHECK(tensor.dtype() == first.dtype() && tensor.device() == first.device(), op,
                " takes one dtype and one device, not ", first.dtype(), " on ", first.device(),
                " and ", tensor.dtype(), " on ", tensor.device());
  }
  TORCH_CHECK(
      element_of(first), op, " has no kernel for ", first.dtype(), " on ", first.device(),
      ": it takes float32 and bfloat16, and float16 on a GPU if regraft was built with nvcc");
  return *element_of(first);
}

void check_shape(const char* op, const Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK(tensor.sizes() == shape, op, " needs the shape ", shape, ", not ", tensor.sizes());
}

Index row_count(const Tensor& x) {
  return c10::multiply_integers(x.sizes().slice(0, x.sizes().size() - 1));
}

Tensor with_dense_rows(const Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

/// The rows of a tensor's last dimension. It copies only if they are not evenly spaced.
class Matrix {
 public:
  explicit Matrix(const Tensor& x)
      : held_(x.is_contiguous() ? x : with_dense_rows(x.reshape({row_count(x), x.size(-1)}))) {}
  operator Rows() const {  // NOLINT(*-explicit-*): it stands for its rows in a job
    return {held_.data_ptr(), held_.is_contiguous() ? held_.size(-1) : held_.stride(0)};
  }

 private:
  Tensor held_;
};

Tensor dense_like(const Tensor& x) { return x.new_empty(x.sizes()); }

/// One task for each row of `x`. The job's temporaries last as long as this call.
void for_rows(const Tensor& x, Element element, const auto& job) {
  launch(x.device(), {job, element, row_count(x), x.size(-1)});
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  const Element element = common_element("rms_norm", {x, weight});
  check_shape("rms_norm's weight", weight, x.size(-1));
  Tensor out = dense_like(x);
  for_rows(x, element, RmsNorm{Matrix(out), Matrix(x), Matrix(weight), static_cast<float>(eps)});
  return out;
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& dy, const Tensor& x,
                                             const Tensor& weight, double eps, bool for_weight) {
  const Element element = common_element("rms_norm_backward", {dy, x, weight});
  check_shape("rms_norm_backward's weight", weight, x.size(-1));
  check_shape("rms_norm_backward's gradient", dy, x.sizes());
  const Index rows = row_count(x);
  const Index most_tasks = !for_weight ? rows : x.is_cpu() ? 32 : 1024;
  const Index rows_each = 1 + ((rows - 1) / std::max<Index>(most_tasks, 1));
  const Index tasks = rows == 0 ? 0 : 1 + ((rows - 1) / rows_each);
  const Tensor dx = dense_like(x);
  const Tensor partial = x.new_empty({tasks, for_weight ? x.size(-1) : 0}, at::kFloat);
  launch(x.device(),
         {RmsNormBackward{Matrix(dx), for_weight ? Matrix(partial) : Rows{}, Matrix(dy), Matrix(x),
                          Matrix(weight), static_cast<float>(eps), rows, rows_each},
          element, tasks, x.size(-1)},
         rows_each);
  return {dx, partial.sum(0).to(x.scalar_type())};
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  const Element element = common_element("swiglu", {gate, up});
  check_shape("swiglu's up", up, gate.sizes());
  Tensor out = dense_like(gate);
  for_rows(gate, element, SwiGlu{Matrix(out), Matrix(gate), Matrix(up)});
  return out;
}

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& dy, const Tensor& gate, const Tensor& up) {
  const Element element = common_element("swiglu_backward", {dy, gate, up});
  for (const Tensor& other : {dy, up}) check_shape("swiglu_backward", other, gate.sizes());
  const Tensor dgate = dense_like(gate);
  const Tensor dup = dense_like(gate);
  for_rows(gate, element,
           SwiGluBackward{Matrix(dgate), Matrix(dup), Matrix(dy), Matrix(gate), Matrix(up)});
  return {dgate, dup};
}

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, bool transposed) {
  const bool wide_angles = common_element("rotary", {cos, sin}) == Element::f32;
  const Element element = wide_angles && x.device() == cos.device()
                              ? common_element("rotary", x)
                              : common_element("rotary", {x, cos});
  TORCH_CHECK(x.dim() <= 4 && x.size(-1) % 2 == 0,
              "rotary takes up to four dimensions, of which the last is even, not ", x.sizes());
  Tensor out = at::empty_like(x);
  const Tensor written = out.stride(-1) == 1 ? out : dense_like(x);
  std::vector<Index> shape(4 - x.sizes().size(), 1);
  shape.insert(shape.end(), x.sizes().begin(), x.sizes().end());
  // The tasks go through memory in its order, which for attention's heads is not that of the shape.
  const bool swapped = x.dim() >= 3 && written.stride(-3) < written.stride(-2);
  std::vector<Tensor> held;
  const auto nested = [&](const Tensor& given) {
    const Tensor& t = held.emplace_back(with_dense_rows(given.expand(x.sizes())).expand(shape));
    return NestedRows{t.data_ptr(), t.stride(0), t.stride(swapped ? 2 : 1),
                      t.stride(swapped ? 1 : 2)};
  };
  const Rotary job{
      nested(written),        nested(x),  nested(cos), nested(sin), shape[swapped ? 2 : 1],
      shape[swapped ? 1 : 2], transposed, wide_angles};
  launch(x.device(), {job, element, row_count(x), x.size(-1) / 2});
  return written.is_same(out) ? out : out.copy_(written);
}

/// A GPU checks the targets in its kernel, so that the host need not wait for them.
Tensor checked_targets(const Tensor& logits, const Tensor& given, Index ignored) {
  TORCH_CHECK(logits.dim() == 2, "cross_entropy takes a matrix, not ", logits.sizes());
  check_shape("cross_entropy's targets", given, logits.size(0));
  TORCH_CHECK(given.scalar_type() == at::kLong && given.device() == logits.device(),
              "cross_entropy's targets must be int64, on the logits' device");
  Tensor targets = given.contiguous();
  for (Index i = 0; targets.is_cpu() && i < targets.numel(); ++i) {
    const Index target = targets.const_data_ptr<Index>()[i];
    TORCH_CHECK_INDEX(target == ignored || (target >= 0 && target < logits.size(1)), "the target ",
                      target, " is out of bounds for ", logits.size(1), " classes");
  }
  return targets;
}

std::tuple<Tensor, Tensor> cross_entropy(const Tensor& logits, const Tensor& given, Index ignored,
                                         double smoothing) {
  const Element element = common_element("cross_entropy", logits);
  const Tensor targets = checked_targets(logits, given, ignored);
  const Tensor losses = logits.new_empty({logits.size(0)}, at::kFloat);
  const Tensor statistics = losses.new_empty({logits.size(0), 2});
  for_rows(logits, element,
           CrossEntropy{losses.data_ptr<float>(), statistics.data_ptr<float>(), Matrix(logits),
                        targets.const_data_ptr<Index>(), ignored, static_cast<float>(smoothing)});
  return {losses, statistics};
}

Tensor cross_entropy_backward(const Tensor& dlosses, const Tensor& logits, const Tensor& statistics,
                              const Tensor& given, Index ignored, double smoothing) {
  const Element element = common_element("cross_entropy_backward", logits);
  const Tensor targets = checked_targets(logits, given, ignored);
  check_shape("cross_entropy_backward's gradient", dlosses, logits.size(0));
  check_shape("cross_entropy_backward's statistics", statistics, {logits.size(0), 2});
  const auto floats = [&](const Tensor& x) { return x.to(logits.device()).contiguous(); };
  Tensor dlogits = dense_like(logits);
  for_rows(logits, element,
           CrossEntropyBackward{
               Matrix(dlogits), Matrix(logits), floats(dlosses).const_data_ptr<float>(),
               floats(statistics).const_data_ptr<float>(), targets.const_data_ptr<Index>(), ignored,
               static_cast<float>(smoothing)});
  return dlogits;
}

void check_bucket(at::TensorList tensors, Index parts, c10::Device device) {
  TORCH_CHECK(parts > 0, "a bucket needs at least one part");
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.dtype() == tensors[0].dtype() && tensor.device() == device,
                "the tensors of a bucket must have one dtype and one device");
  }
}

Tensor pack_bucket(at::TensorList tensors, Index parts, at::ScalarType dtype, double scale) {
  TORCH_CHECK(!tensors.empty(), "a bucket needs a tensor");
  check_bucket(tensors, parts, tensors[0].device());
  Tensor buffer = tensors[0].new_empty({parts, packed_width(tensors, parts)}, dtype);
  pack(buffer, tensors, scale);
  return buffer;
}

std::vector<Tensor> unpack_bucket(const Tensor& buffer, at::TensorList like, double scale) {
  TORCH_CHECK(buffer.dim() == 2, "a bucket is a matrix, not ", buffer.sizes());
  const Index parts = buffer.size(0);
  check_bucket(like, parts, buffer.device());
  check_shape("a bucket of these tensors", buffer, {parts, packed_width(like, parts)});
  std::vector<Tensor> tensors;
  for (const Tensor& tensor : like) tensors.push_back(dense_like(tensor));
  unpack(tensors, part_sizes(like, parts), buffer.contiguous(), scale);
  return tensors;
}

torch::Library make_library() {
  torch::Library library(torch::Library::FRAGMENT, "regraft", std::nullopt, __FILE__, __LINE__);
  const auto add = [&library](const std::string& name, const std::string& signature, auto* kernel) {
    library.def((name + signature).c_str());
    for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
      library.impl(name.c_str(), torch::dispatch(key, kernel));
  };
  add("rms_norm", "(Tensor x, Tensor weight, float eps) -> Tensor", rms_norm);
  add("rms_norm_backward",
      "(Tensor dy, Tensor x, Tensor weight, float eps, bool for_weight) -> (Tensor, Tensor)",
      rms_norm_backward);
  add("swiglu", "(Tensor gate, Tensor up) -> Tensor", swiglu);
  add("swiglu_backward", "(Tensor dy, Tensor gate, Tensor up) -> (Tensor, Tensor)",
      swiglu_backward);
  add("rotary", "(Tensor x, Tensor cos, Tensor sin, bool transposed=False) -> Tensor", rotary);
  add("cross_entropy",
      "(Tensor logits, Tensor targets, int ignored, float smoothing=0.) -> (Tensor, Tensor)",
      cross_entropy);
  add("cross_entropy_backward",
      "(Tensor dlosses, Tensor logits, Tensor statistics, Tensor targets, int ignored, float "
      "smoothing=0.) -> Tensor",
      cross_entropy_backward);
  add("grouped_mm", "(Tensor x, Tensor weights, Tensor ends) -> Tensor", grouped_mm);
  add("grouped_outer", "(Tensor a, Tensor b, Tensor ends, float scale=1.) -> Tensor",
      grouped_outer);
  add("linear_scan", "(Tensor a, Tensor b, int dim) -> Tensor", linear_scan);
  add("linear_scan_backward", "(Tensor dh, Tensor a, Tensor h, int dim) -> (Tensor, Tensor)",
      linear_scan_backward);
  add("pack", "(Tensor[] tensors, int parts, ScalarType dtype, float scale=1.) -> Tensor",
      pack_bucket);
  add("unpack", "(Tensor buffer, Tensor[] like, float scale=1.) -> Tensor[]", unpack_bucket);
  // A gradient of these is an error, where PyTorch would only warn and give a wrong one.
  for (const char* name : {"rms_norm_backward", "swiglu_backward", "cross_entropy_backward",
                           "grouped_outer", "linear_scan_backward", "pack", "unpack"})
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                       torch::autograd::autogradNotImplementedFallback()));
  return library;
}

}  // namespace

void register_operators() { static const torch::Library library = make_library(); }

}  // namespace regraft::impl::kernels
