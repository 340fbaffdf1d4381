// A convolution of images whose weight is kept in the blocks that oneDNN reads it in. ATen's own
// makes those in every call, which for few or small images takes longer than the arithmetic.
//
// Both operators are composite. Where oneDNN is absent or switched off, and for whatever traces or
// differentiates them, they are a copy in channels-last order and ATen's convolution.
#pragma once

namespace regraft::impl::runtime {

/// Defines `regraft::pack_filters` and `regraft::packed_convolution`, at its first call.
void register_packed_convolution();

}  // namespace regraft::impl::runtime
