#include "ir/size.hpp"

#include <limits>

#include "analysis/shapes.hpp"
#include "support/catch.hpp"

namespace regraft::impl {

TEST_CASE("sizes have one normal form") {
  const Size a = Size::symbol("a");
  const Size b = Size::symbol("b");
  CHECK((a + b) * (a - b) == a * a - b * b);
  CHECK((b * a * Size(2) - Size(1) + a).text() == "a + 2*a*b - 1");
  CHECK((a - a).constant() == 0);
  CHECK(floordiv(a * b * Size(6), b * Size(2)) == a * Size(3));
  CHECK(floordiv(a + Size(1), Size(2)).text() == "floordiv(a + 1, 2)");
  CHECK(mod(a * Size(4), Size(2)) == Size(0));
  CHECK(max(a + Size(1), Size(1)) == a + Size(1));
  CHECK(min(a, b).text() == "min(a, b)");
}

TEST_CASE("only what holds for all sizes is provable") {
  const Size a = Size::symbol("a");
  CHECK((a * a + Size(1)).provably_nonnegative());
  CHECK_FALSE((a - Size(1)).provably_nonnegative());
  CHECK(floordiv(a, Size(2)).provably_nonnegative());
  CHECK_FALSE(floordiv(a - Size(3), Size(2)).provably_nonnegative());
}

TEST_CASE("integers round down and never wrap") {
  CHECK(floordiv(Size(-7), Size(2)) == Size(-4));
  CHECK(mod(Size(-7), Size(2)) == Size(1));
  CHECK(mod(Size(7), Size(-2)) == Size(-1));
  const Size lowest(std::numeric_limits<std::int64_t>::min());
  CHECK_THROWS_AS(lowest - Size(1), ArithmeticError);
  CHECK_THROWS_AS(floordiv(lowest, Size(-1)), ArithmeticError);
  CHECK_THROWS_AS(mod(Size(1), Size(0)), ArithmeticError);
}

TEST_CASE("a view exists only within contiguous runs of dimensions") {
  CHECK(reshaped_strides({{2, 3, 4}, {24, 4, 1}}, {2, 12}) == List{24, 1});
  CHECK(reshaped_strides({{2, 3, 4}, {24, 4, 1}}, {6, 4}) == std::nullopt);
  CHECK(reshaped_strides({{6, 4}, {1, 6}}, {2, 3, 4}) == List{3, 1, 6});
  CHECK(reshaped_strides({{6, 4}, {4, 1}}, {5, 5}) == std::nullopt);
}

}  // namespace regraft::impl
