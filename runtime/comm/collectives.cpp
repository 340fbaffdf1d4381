#include "comm/collectives.hpp"

#include <ATen/ops/cat.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "comm/route.hpp"
#include "kernels/transfer.hpp"

namespace regraft::impl::runtime {
namespace {

using kernels::packed_width;
using kernels::part_sizes;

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

/// What a mean is divided by before it is summed, and after.
struct Divisors {
  int early, late;
};

/// A sum in f16 overflows where the mean would not, so that dtype is divided first.
Divisors divisors_of(const Transport& group, at::TensorList tensors, bool mean) {
  const int count = mean ? group.size() : 1;
  return dtype_of(tensors) == at::kHalf ? Divisors{count, 1} : Divisors{1, count};
}

/// Makes the transfer run the `operation`, and then do the rest.
Transfer running(Transfer transfer, std::function<Completion()> operation,
                 std::function<void()> rest) {
  transfer.send = [operation = std::move(operation), rest = std::move(rest)] {
    RECORD_USER_SCOPE("comm::message");
    return [arrive = operation(), rest] {
      arrive();
      rest();
    };
  };
  return transfer;
}

/// The same, unless `in` is empty, as it then is on every rank.
Transfer sending(
    Transfer transfer, const at::Tensor& in, std::function<Completion()> operation,
    std::function<void()> rest = [] {}) {
  if (in.numel() == 0) return transfer;
  return running(std::move(transfer), std::move(operation), std::move(rest));
}

/// Copies the rows that both have, and clears the target's others.
void fill_rows(const at::Tensor& target, const at::Tensor& source) {
  const std::int64_t rows = std::min(target.size(0), source.size(0));
  target.slice(0, 0, rows).copy_(source.slice(0, 0, rows));
  target.slice(0, rows).zero_();
}

}  // namespace

Completion Transfer::start() const {
  return send ? send() : [] {};
}

Transfer Collectives::all_gather(Transport& group, at::TensorList shards, at::IntArrayRef rows,
                                 Dtype dtype) {
  const at::ScalarType sent = dtype.value_or(dtype_of(shards));
  TORCH_CHECK(rows.size() == shards.size(), "each shard needs its number of rows");
  const bool alone = shards.size() == 1;
  Transfer transfer;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::int64_t held = rows_of(shards[i]) * group.size();
    TORCH_CHECK(rows[i] >= 0 && rows[i] <= held, "the shards hold ", held, " rows, not ", rows[i]);
    transfer.results.push_back(with_rows(shards[i], alone ? held : rows[i], sent));
  }
  const std::array<std::int64_t, 2> shape{group.size(), packed_width(shards, 1)};
  const at::Tensor out = alone
                             ? transfer.results[0].view(shape)
                             : transfer.staging.emplace_back(spares_.take(shards[0], shape, sent));
  if (alone) transfer.results[0] = transfer.results[0].slice(0, 0, rows[0]);
  const bool as_it_is = alone && sent == shards[0].scalar_type();
  const at::Tensor in = as_it_is ? plain(shards[0]) : out.narrow(0, group.rank(), 1);
  if (!as_it_is) kernels::pack(in, shards);
  return sending(
      transfer, in, [&group, out, in] { return group.all_gather(out, in); },
      [results = transfer.results, sizes = part_sizes(shards, 1), out] {
        if (results.size() > 1) kernels::unpack(results, sizes, out);
      });
}

Transfer Collectives::reduce_scatter(Transport& group, at::TensorList wholes, bool mean,
                                     Dtype dtype) {
  const at::ScalarType kept = dtype.value_or(dtype_of(wholes));
  const int world = group.size();
  const bool alone = wholes.size() == 1;
  Transfer transfer;
  for (const at::Tensor& whole : wholes)
    transfer.results.push_back(with_rows(whole, (rows_of(whole) + world - 1) / world, kept));
  const Divisors divisors = divisors_of(group, wholes, mean);
  const at::Tensor in = alone && rows_of(wholes[0]) % world == 0 && divisors.early == 1
                            ? plain(wholes[0])
                            : transfer.staging.emplace_back(packed(wholes, world, divisors.early));
  const at::Tensor out =
      alone ? transfer.results[0]
            : transfer.staging.emplace_back(spares_.take(in, {1, in.size(1)}, kept));
  return sending(
      transfer, in,
      [&group, out, in, divisors] { return group.reduce_scatter(out, in, divisors.late); },
      [results = transfer.results, out] {
        if (results.size() > 1) kernels::unpack(results, part_sizes(results, 1), out);
      });
}

Transfer Collectives::all_reduce(Transport& group, at::TensorList tensors, bool mean) {
  const bool alone = tensors.size() == 1;
  const Divisors divisors = divisors_of(group, tensors, mean);
  const at::Tensor buffer = packed(tensors, 1, divisors.early);
  Transfer transfer{.staging = Tensors(alone ? 0 : 1, buffer)};
  for (const at::Tensor& tensor : tensors) {
    transfer.results.push_back(alone ? buffer.view(tensor.sizes())
                                     : spares_.take(tensor, tensor.sizes(), tensor.scalar_type()));
  }
  // Summing and then dividing, as some versions of Gloo return the sum when asked for the mean.
  return sending(
      transfer, buffer, [&group, buffer] { return group.all_reduce(buffer); },
      [results = transfer.results, buffer, divisor = divisors.late] {
        kernels::sum(buffer, buffer.view(-1), divisor);
        if (results.size() > 1) kernels::unpack(results, part_sizes(results, 1), buffer);
      });
}

Transfer Collectives::all_to_all(Transport& group, const at::Tensor& x) {
  TORCH_CHECK(rows_of(x) % group.size() == 0, x.size(0), " rows cannot be split among ",
              group.size(), " ranks");
  const at::Tensor in = plain(x);
  const at::Tensor out = with_rows(x, x.size(0), x.scalar_type());
  return sending({{out}}, in, [&group, out, in] { return group.all_to_all(out, in, {}, {}); });
}

Transfer Collectives::all_to_all(Transport& group, const at::Tensor& x, const at::Tensor& ends,
                                 std::int64_t rows, bool back) {
  const Route route(ends, group.size(), group.rank());
  Route::Rows sent = route.leaving();
  Route::Rows received = route.arriving();
  if (back) std::swap(sent, received);
  const std::int64_t sent_rows = std::reduce(sent.begin(), sent.end());
  const std::int64_t received_rows = std::reduce(received.begin(), received.end());
  const auto buffer = [&](std::int64_t count) { return with_rows(x, count, x.scalar_type()); };

  at::Tensor in = rows_of(x) < sent_rows ? buffer(sent_rows) : plain(x.slice(0, 0, sent_rows));
  if (rows_of(x) < sent_rows) fill_rows(in, x);
  const at::Tensor result = buffer(std::max(rows, received_rows));
  fill_rows(result.slice(0, received_rows), x.slice(0, sent_rows));
  at::Tensor out = result.slice(0, 0, received_rows);

  // The experts' side holds its rows in another order than they travel in.
  at::Tensor by_rank = buffer(back ? sent_rows : received_rows);
  if (back) at::cat_out(by_rank, route.by_rank(in));
  const std::int64_t width = c10::multiply_integers(x.sizes().slice(1));
  for (std::int64_t& count : sent) count *= width;
  for (std::int64_t& count : received) count *= width;
  return running(
      {.results = {result.slice(0, 0, rows)}, .staging = {by_rank}},
      [&group, target = back ? out : by_rank, source = back ? by_rank : in, sent, received] {
        return group.all_to_all(target, source, sent, received);
      },
      [out, pieces = back ? Tensors() : route.by_expert(by_rank)]() mutable {
        if (!pieces.empty()) at::cat_out(out, pieces);
      });
}

Transfer Collectives::copy(const at::Tensor& x, c10::Device device, bool overlaps) {
  const bool pinned = device.is_cpu() && x.is_cuda();
  const at::Tensor out = x.new_empty(x.sizes(), x.options().device(device).pinned_memory(pinned));
  return {.results = {out}, .send = [out, x, overlaps] {
            out.copy_(x, overlaps);
            return [] {};
          }};
}

at::Tensor Collectives::with_rows(const at::Tensor& like, std::int64_t rows, at::ScalarType dtype) {
  std::vector<std::int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return spares_.take(like, shape, dtype);
}

at::Tensor Collectives::packed(at::TensorList tensors, std::int64_t parts, int divisor) {
  const at::ScalarType dtype = dtype_of(tensors);
  at::Tensor buffer = spares_.take(tensors[0], {parts, packed_width(tensors, parts)}, dtype);
  kernels::pack(buffer, tensors, 1.0 / divisor);
  return buffer;
}

}  // namespace regraft::impl::runtime
