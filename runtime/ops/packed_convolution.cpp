#include "ops/packed_convolution.hpp"

#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/conv2d.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <optional>
#include <vector>

namespace regraft::impl::runtime {
namespace {

using at::IntArrayRef;
using at::Tensor;

std::optional<c10::OperatorHandle> find(const char* name) {
  return c10::Dispatcher::singleton().findSchema({name, ""});
}

Tensor call(const c10::OperatorHandle& op, std::vector<c10::IValue> stack) {
  op.callBoxed(stack);
  return stack[0].toTensor();
}

bool suits_onednn(const Tensor& x) {
  return !at::isTensorSubclassLike(x) && x.is_cpu() && x.scalar_type() == at::kFloat &&
         x.numel() > 0 && !(c10::GradMode::is_enabled() && x.requires_grad()) &&
         !x._fw_grad(0).defined() && at::globalContext().userEnabledMkldnn();
}

/// One number may stand for both dimensions.
std::vector<std::int64_t> both(IntArrayRef given) {
  return given.size() == 1 ? std::vector(2, given[0]) : given.vec();
}

Tensor pack_filters(const Tensor& weight, IntArrayRef stride, IntArrayRef padding,
                    IntArrayRef dilation, std::int64_t groups) {
  static const auto kReorder = find("mkldnn::_reorder_convolution_weight");
  Tensor plain = weight.clone(at::MemoryFormat::ChannelsLast);
  if (!kReorder || !suits_onednn(weight)) return plain;
  return call(*kReorder, {plain, both(padding), both(stride), both(dilation), groups, {}});
}

Tensor packed_convolution(const Tensor& x, const Tensor& filters, const std::optional<Tensor>& bias,
                          IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                          std::int64_t groups) {
  static const auto kConvolve = find("mkldnn::_convolution_pointwise");
  const Tensor images = x.contiguous(at::MemoryFormat::ChannelsLast);
  const bool is_autocast = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
  if (kConvolve && filters.is_mkldnn() && suits_onednn(x) && (!bias || suits_onednn(*bias)) &&
      !is_autocast) {
    return call(*kConvolve, {images,
                             filters,
                             bias ? bias->contiguous() : c10::IValue(),
                             both(padding),
                             both(stride),
                             both(dilation),
                             groups,
                             "none",
                             c10::List<std::optional<at::Scalar>>(),
                             {}});
  }
  const Tensor weight = filters.is_mkldnn() ? filters.to_dense() : filters;
  return at::conv2d(images, weight, bias, stride, padding, dilation, groups)
      .contiguous(at::MemoryFormat::ChannelsLast);
}

torch::Library make_library() {
  torch::Library library(torch::Library::FRAGMENT, "regraft", std::nullopt, __FILE__, __LINE__);
  library.def(
      "pack_filters(Tensor weight, int[] stride, int[] padding, int[] dilation, int groups) -> "
      "Tensor",
      pack_filters);
  library.def(
      "packed_convolution(Tensor input, Tensor filters, Tensor? bias, int[] stride, int[] padding, "
      "int[] dilation, int groups) -> Tensor",
      packed_convolution);
  return library;
}

}  // namespace

void register_packed_convolution() { static const torch::Library library = make_library(); }

}  // namespace regraft::impl::runtime
