// The kernels for a tensor in equal parts along one dimension. That dimension is `blocks` runs,
// each of which is divided.
#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/text.hpp"
#include "ops/kernel.hpp"
#include "ops/literals.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

/// A view with the parts first, and the blocks apart from the rest of their dimension.
at::Tensor by_parts(const at::Tensor& x, std::int64_t dim, std::int64_t blocks,
                    std::int64_t count) {
  TORCH_CHECK(count > 0 && dim >= 0, "parts need a dimension and a number of ranks");
  const std::int64_t run = x.size(dim) / std::max<std::int64_t>(blocks, 1);
  if (run % count != 0 || run * blocks != x.size(dim)) {
    throw Error({.message = concat("a size of ", run, " cannot be split among ", count, " ranks"),
                 .hint = concat("pad it to a multiple of ", count)});
  }
  return x.unflatten(dim, {blocks, count, run / count}).movedim(dim + 1, 0);
}

/// A new tensor whose first dimension counts the parts from `first` to before `end`.
at::Tensor take_parts(const at::Tensor& x, std::int64_t dim, std::int64_t blocks,
                      std::int64_t count, std::int64_t first, std::int64_t end) {
  return by_parts(x, dim, blocks, count)
      .slice(0, first, end)
      .clone(at::MemoryFormat::Contiguous)
      .flatten(dim + 1, dim + 2);
}

/// The reverse of taking all parts, into a dense tensor whose dimensions lie in that order.
at::Tensor interleave(const at::Tensor& parts, std::int64_t dim, std::int64_t blocks,
                      const std::vector<std::int64_t>& order) {
  const std::int64_t count = parts.size(0);
  std::vector<std::int64_t> shape = parts.sizes().slice(1).vec();
  TORCH_CHECK(order.size() == shape.size() && dim >= 0 && dim < std::ssize(shape),
              "these parts do not fit the result");
  shape[dim] *= count;
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t step = 1;
  for (const std::int64_t d : order | std::views::reverse)
    strides[d] = std::exchange(step, step * std::max<std::int64_t>(shape[d], 1));
  const at::Tensor whole = parts.new_empty_strided(shape, strides);
  const at::Tensor places = by_parts(whole, dim, blocks, count);
  places.copy_(parts.reshape(places.sizes()));
  return whole;
}

at::Tensor at_once(const Transfer& transfer) {
  transfer.start()();
  return transfer.results[0];
}

}  // namespace

Kernel parts_kernel(std::string_view op, const Term& result) {
  const auto kernel = [](const auto& compute) -> Kernel {
    return [compute](Context& c, Stack& s) {
      c.collectives.spares().drop();
      s = {compute(c, s[0].toTensor(), s)};
    };
  };
  if (op == "comm.parts") {
    return kernel([](Context& /*context*/, const at::Tensor& x, const Stack& s) {
      return take_parts(x, s[1].toInt(), s[2].toInt(), s[3].toInt(), 0, s[3].toInt());
    });
  }
  if (op == "comm.part") {
    return kernel([](Context& c, const at::Tensor& x, const Stack& s) {
      const int rank = c.comm.group(s[4].toStringRef(), s[3].toInt()).rank();
      return take_parts(x, s[1].toInt(), s[2].toInt(), s[3].toInt(), rank, rank + 1).squeeze(0);
    });
  }
  if (op == "comm.interleave") {
    return kernel(
        [order = memory_order(result)](Context& /*context*/, const at::Tensor& x, const Stack& s) {
          return interleave(x, s[1].toInt(), s[2].toInt(), order);
        });
  }
  // These two serve a graph whose rewriting was stopped midway, and so need no overlap.
  if (op == "comm.join") {
    return kernel([order = memory_order(result)](Context& c, const at::Tensor& x, const Stack& s) {
      Transport& group = c.comm.group(s[3].toStringRef());
      const at::Tensor parts =
          at_once(c.collectives.all_gather(group, x.unsqueeze(0), group.size()));
      return interleave(parts, s[1].toInt(), s[2].toInt(), order);
    });
  }
  if (op != "comm.total") return {};
  return kernel([order = memory_order(result)](Context& c, const at::Tensor& x, const Stack& s) {
    const at::Tensor sum =
        at_once(c.collectives.all_reduce(c.comm.group(s[1].toStringRef()), x, false));
    return x.dim() == 0 ? sum : interleave(sum.unsqueeze(0), 0, 1, order);
  });
}

}  // namespace regraft::impl::runtime
