#include "runtime/collectives.hpp"

#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kernels/transfer.hpp"

namespace regraft::runtime {
namespace {

std::int64_t rows_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() > 0,
              "this collective splits rows, so it needs a tensor with dimensions");
  return tensor.size(0);
}

/// Transports see only bytes, so a lazy conjugation or negation must be carried out first.
at::Tensor plain(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

at::ScalarType dtype_of(at::TensorList tensors) {
  TORCH_CHECK(!tensors.empty(), "this collective needs a tensor");
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.dtype() == tensors[0].dtype() && tensor.device() == tensors[0].device(),
                "the tensors of one collective must have one dtype and one device");
  }
  return tensors[0].scalar_type();
}

std::vector<std::int64_t> part_sizes(at::TensorList tensors, std::int64_t parts) {
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& tensor : tensors) sizes.push_back(kernels::part_size(tensor, parts));
  return sizes;
}

std::int64_t width(at::TensorList tensors, std::int64_t parts) {
  const auto sizes = part_sizes(tensors, parts);
  return std::reduce(sizes.begin(), sizes.end());
}

}  // namespace

Tensors Collectives::all_gather(Transport& group, at::TensorList shards, at::IntArrayRef rows,
                                Dtype dtype) {
  const at::ScalarType sent = dtype.value_or(dtype_of(shards));
  TORCH_CHECK(rows.size() == shards.size(), "each shard needs its number of rows");
  Pending pending{Lane::gather};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::int64_t held = rows_of(shards[i]) * group.size();
    TORCH_CHECK(rows[i] >= 0 && rows[i] <= held, "the shards hold ", held, " rows, not ", rows[i]);
    pending.results.push_back(with_rows(shards[i], shards.size() == 1 ? held : rows[i], sent));
  }
  const std::array<std::int64_t, 2> shape{group.size(), width(shards, 1)};
  at::Tensor out;
  if (shards.size() == 1) {
    out = pending.results[0].view(shape);
    pending.results[0] = pending.results[0].slice(0, 0, rows[0]);
  } else {
    out = spares_.take(shards[0], shape, sent);
    pending.epilogue = [results = pending.results, sizes = part_sizes(shards, 1), out] {
      kernels::unpack(results, sizes, out);
    };
  }
  if (shards.size() == 1 && sent == shards[0].scalar_type()) {
    pending.input = plain(shards[0]);
  } else {
    pending.input = out.narrow(0, group.rank(), 1);
    kernels::pack(pending.input, shards);
  }
  const auto operation = [&group, out, in = pending.input] { return group.all_gather(out, in); };
  return start(std::move(pending), operation);
}

Tensors Collectives::reduce_scatter(Transport& group, at::TensorList wholes, bool mean,
                                    Dtype dtype) {
  const at::ScalarType kept = dtype.value_or(dtype_of(wholes));
  const int world = group.size();
  Pending pending{Lane::reduce};
  for (const at::Tensor& whole : wholes)
    pending.results.push_back(with_rows(whole, (rows_of(whole) + world - 1) / world, kept));
  const bool even = wholes.size() == 1 && rows_of(wholes[0]) % world == 0;
  pending.input = even ? plain(wholes[0]) : packed(wholes, world);
  at::Tensor out = pending.results[0];
  if (wholes.size() > 1) {
    out = spares_.take(wholes[0], {1, width(wholes, world)}, kept);
    pending.epilogue = [results = pending.results, out] {
      kernels::unpack(results, part_sizes(results, 1), out);
    };
  }
  const auto operation = [&group, out, in = pending.input, divisor = mean ? world : 1] {
    return group.reduce_scatter(out, in, divisor);
  };
  return start(std::move(pending), operation);
}

Tensors Collectives::all_reduce(Transport& group, at::TensorList tensors, bool mean) {
  Pending pending{Lane::reduce};
  const at::Tensor buffer = pending.input = packed(tensors, 1);
  for (const at::Tensor& tensor : tensors) {
    pending.results.push_back(tensors.size() == 1
                                  ? buffer.view(tensor.sizes())
                                  : spares_.take(tensor, tensor.sizes(), tensor.scalar_type()));
  }
  // Summing and then dividing, as some versions of Gloo return the sum when asked for the mean.
  pending.epilogue = [results = pending.results, buffer, divisor = mean ? group.size() : 1] {
    if (divisor > 1) kernels::sum(buffer, buffer.view(-1), divisor);
    if (results.size() > 1) kernels::unpack(results, part_sizes(results, 1), buffer);
  };
  return start(std::move(pending), [&group, buffer] { return group.all_reduce(buffer); });
}

at::Tensor Collectives::all_to_all(Transport& group, const at::Tensor& x) {
  TORCH_CHECK(rows_of(x) % group.size() == 0, x.size(0), " rows cannot be split among ",
              group.size(), " ranks");
  const at::Tensor in = plain(x);
  const at::Tensor out = with_rows(x, x.size(0), x.scalar_type());
  return start({Lane::gather, {out}, in},
               [&group, out, in] { return group.all_to_all(out, in); })[0];
}

void Collectives::wait(const at::Tensor& result) {
  const auto is_it = [&result](const at::Tensor& other) { return other.is_same(result); };
  const auto found = std::ranges::find_if(pending_, [&](const Pending& pending) {
    return std::ranges::any_of(pending.results, is_it);
  });
  if (found == pending_.end()) return;
  const Pending pending = std::move(*found);
  pending_.erase(found);
  streams_.launch(pending.lane, [pending] {
    (*pending.finish)();
    pending.epilogue();
  });
  streams_.wait(Lane::compute, streams_.record(pending.lane));
  spares_.offer(pending.input);
}

void Collectives::wait_for_all() {
  while (!pending_.empty()) wait(at::Tensor(pending_.front().results[0]));
}

at::Tensor Collectives::with_rows(const at::Tensor& like, std::int64_t rows, at::ScalarType dtype) {
  std::vector<std::int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return spares_.take(like, shape, dtype);
}

at::Tensor Collectives::packed(at::TensorList tensors, std::int64_t parts) {
  const at::ScalarType dtype = dtype_of(tensors);
  at::Tensor buffer = spares_.take(tensors[0], {parts, width(tensors, parts)}, dtype);
  kernels::pack(buffer, tensors);
  return buffer;
}

Tensors Collectives::start(Pending pending, std::function<Completion()> operation) {
  if (pending.input.numel() == 0) return pending.results;  // it is empty on every rank
  RECORD_USER_SCOPE("comm::message");
  streams_.wait(pending.lane, streams_.record(Lane::compute));
  streams_.launch(pending.lane, [finish = pending.finish, operation = std::move(operation)] {
    *finish = operation();
  });
  return pending_.emplace_back(std::move(pending)).results;
}

}  // namespace regraft::runtime
