#include "comm/route.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace regraft::impl::runtime {
namespace {

/// A matrix with `height` rows, which is listed row by row, listed column by column.
template <class T>
std::vector<T> transposed(const std::vector<T>& items, std::int64_t height) {
  const std::int64_t width = std::ssize(items) / height;
  std::vector<T> made;
  for (std::int64_t column = 0; column < width; ++column) {
    for (std::int64_t row = 0; row < height; ++row) made.push_back(items[(row * width) + column]);
  }
  return made;
}

}  // namespace

Route::Route(const at::Tensor& ends, int ranks, int rank) : ranks_(ranks), rank_(rank) {
  TORCH_CHECK(ends.dim() == 2 && ends.size(0) == ranks && ends.size(1) > 0 &&
                  ends.size(1) % ranks == 0 && at::isIntegralType(ends.scalar_type(), false),
              "a route has integers, a row for each rank, and equally many experts on each");
  held_ = ends.size(1) / ranks;
  const at::Tensor table = ends.to(at::kCPU, at::kLong);
  const auto numbers = table.accessor<std::int64_t, 2>();
  for (int from = 0; from < ranks; ++from) {
    for (std::int64_t start = 0, expert = 0; expert < table.size(1); ++expert) {
      const std::int64_t end = std::max(start, numbers[from][expert]);
      counts_.push_back(end - std::exchange(start, end));
    }
  }
}

Route::Rows Route::leaving() const {
  Rows rows(ranks_);
  for (std::int64_t to = 0; to < ranks_; ++to) {
    for (std::int64_t expert = 0; expert < held_; ++expert) rows[to] += count(rank_, to, expert);
  }
  return rows;
}

Route::Rows Route::arriving() const {
  Rows rows(ranks_);
  for (std::int64_t i = 0; const std::int64_t run : runs()) rows[i++ / held_] += run;
  return rows;
}

Route::Rows Route::own_ends() const {
  Rows ends(held_);
  for (std::int64_t i = 0; const std::int64_t run : runs()) ends[i++ % held_] += run;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  return ends;
}

std::vector<at::Tensor> Route::by_expert(const at::Tensor& by_rank) const {
  return transposed(by_rank.split_with_sizes(runs()), ranks_);
}

std::vector<at::Tensor> Route::by_rank(const at::Tensor& by_expert) const {
  return transposed(by_expert.split_with_sizes(transposed(runs(), ranks_)), held_);
}

Route::Rows Route::runs() const {
  Rows rows;
  for (std::int64_t from = 0; from < ranks_; ++from) {
    for (std::int64_t expert = 0; expert < held_; ++expert)
      rows.push_back(count(from, rank_, expert));
  }
  return rows;
}

}  // namespace regraft::impl::runtime
