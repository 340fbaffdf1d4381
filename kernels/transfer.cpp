#include "kernels/transfer.hpp"

#include <algorithm>
#include <numeric>

#include "kernels/launch.hpp"

namespace regraft::impl::kernels {
namespace {

Index tiles(Index count) { return (count + kTile - 1) / kTile; }

void repack_by_operators(const at::Tensor& buffer, at::TensorList tensors, at::IntArrayRef sizes,
                         double scale, bool unpacks) {
  Index column = 0;
  for (std::size_t i = 0; i < tensors.size(); column += sizes[i++]) {
    for (Index part = 0; part < buffer.size(0); ++part) {
      const at::Tensor own = tensors[i].view(-1).slice(0, part * sizes[i], (part + 1) * sizes[i]);
      const at::Tensor room = buffer[part].narrow(0, column, sizes[i]);
      const at::Tensor packed = room.slice(0, 0, own.numel());
      const at::Tensor& from = unpacks ? packed : own;
      const auto wide = [&] { return from.to(c10::promoteTypes(from.scalar_type(), at::kFloat)); };
      (unpacks ? own : packed).copy_(scale == 1 ? from : wide().mul(scale));
      if (!unpacks) room.slice(0, own.numel()).zero_();
    }
  }
}

void repack(const at::Tensor& buffer, at::TensorList tensors, at::IntArrayRef sizes, double scale,
            bool unpacks) {
  if (tensors.empty()) return;
  if (!element_of(buffer) || !element_of(tensors[0])) {
    repack_by_operators(buffer, tensors, sizes, scale, unpacks);
    return;
  }
  Index column = 0;
  for (std::size_t next = 0; next < tensors.size();) {
    Repack job{{buffer.data_ptr(), buffer.size(1)},
               *element_of(buffer),
               unpacks,
               static_cast<float>(scale)};
    Index tasks = 0;
    for (; next < tensors.size() && job.piece_count < Repack::kMostPieces; ++next) {
      job.pieces[job.piece_count++] = {tensors[next].data_ptr(), tensors[next].numel(), sizes[next],
                                       column, tasks};
      tasks += buffer.size(0) * tiles(sizes[next]);
      column += sizes[next];
    }
    launch(buffer.device(), {job, *element_of(tensors[0]), tasks, kTile});
  }
}

}  // namespace

std::vector<std::int64_t> part_sizes(at::TensorList tensors, std::int64_t parts) {
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& tensor : tensors) {
    const Index rows = tensor.dim() == 0 || tensor.numel() == 0 ? 1 : tensor.size(0);
    sizes.push_back((rows + parts - 1) / parts * (tensor.numel() / rows));
  }
  return sizes;
}

std::int64_t packed_width(at::TensorList tensors, std::int64_t parts) {
  const auto sizes = part_sizes(tensors, parts);
  return std::reduce(sizes.begin(), sizes.end());
}

void pack(const at::Tensor& buffer, at::TensorList tensors, double scale) {
  std::vector<at::Tensor> dense;
  for (const at::Tensor& tensor : tensors)
    dense.push_back(tensor.resolve_conj().resolve_neg().contiguous());
  repack(buffer, dense, part_sizes(tensors, buffer.size(0)), scale, false);
}

void unpack(at::TensorList tensors, at::IntArrayRef sizes, const at::Tensor& buffer, double scale) {
  repack(buffer, tensors, sizes, scale, true);
}

void sum(const at::Tensor& out, at::TensorList parts, std::int64_t divisor) {
  const bool in_place = out.data_ptr() == parts[0].data_ptr();
  if (in_place && parts.size() == 1 && divisor == 1) return;
  if (element_of(out) && element_of(parts[0]) && parts.size() <= Sum::kMostParts) {
    Sum job{out.data_ptr(), *element_of(out), static_cast<float>(divisor), out.numel()};
    for (const at::Tensor& part : parts) job.parts[job.part_count++] = part.data_ptr();
    launch(out.device(), {job, *element_of(parts[0]), tiles(out.numel()), kTile});
    return;
  }
  const at::Tensor flat = out.view(-1);
  if (!in_place) flat.copy_(parts[0]);
  for (const at::Tensor& part : parts.slice(1)) flat.add_(part);
  if (divisor != 1) flat.div_(divisor);
}

}  // namespace regraft::impl::kernels
