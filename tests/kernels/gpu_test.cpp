// The GPU's teams, on CPU threads, against the CPU's kernels: short, long and misaligned rows.
#include "../doubles/cuda_threads.hpp"
// After the double.
#include <cmath>
#include <functional>

#include "kernels/gpu.cu"
#include "support/catch.hpp"

namespace regraft::impl::kernels {
namespace {

constexpr Index kRows = 5;
constexpr std::array<Index, kRows> kTargets{0, -100, 1, 1, 0};

/// Matrices of one width, in memory that shows a write beside them.
template <class T>
class Matrices {
 public:
  /// Matrix i starts `shift` times i elements past a vector's start.
  Matrices(Index width, Index shift) : width_(width), shift_(shift) {}

  Rows next() { return add(narrow_); }
  Rows next_wide() { return add(wide_); }
  std::vector<float> numbers() const {
    std::vector<float> all;
    const auto append = [&all](const auto& matrices) {
      for (const auto& matrix : matrices) {
        for (const auto number : matrix) all.push_back(load(number));
      }
    };
    append(narrow_);
    append(wide_);
    return all;
  }

 private:
  template <class Number>
  Rows add(std::deque<std::vector<Number>>& matrices) {
    const Index start = shift_ * ++count_;
    auto& numbers = matrices.emplace_back(start + (kRows * width_) + 16);
    for (Index i = 0; Number& number : numbers)
      store(number, std::sin(static_cast<float>((++i * count_) + count_)));
    return {numbers.data() + start, width_};
  }

  Index width_, shift_, count_ = 0;
  std::deque<std::vector<T>> narrow_;
  std::deque<std::vector<float>> wide_;
};

Index tiles(Index count) { return (count + kTile - 1) / kTile; }
float* floats(Rows rows) { return static_cast<float*>(rows.data); }
NestedRows nested(Rows rows) { return {rows.data, rows.stride, 0, 0}; }

template <class T>
std::vector<Launch> every_kernel(Matrices<T>& m, Element element, Index width) {
  std::vector<Launch> launches;
  const auto add = [&](const auto& job, Index tasks, Index task_width) {
    launches.push_back({job, element, tasks, task_width});
  };
  add(RmsNorm{m.next(), m.next(), m.next(), 0.1F}, kRows, width);
  add(RmsNormBackward{m.next(), m.next_wide(), m.next(), m.next(), m.next(), 0.1F, kRows, 2}, 3,
      width);
  add(SwiGlu{m.next(), m.next(), m.next()}, kRows, width);
  add(SwiGluBackward{m.next(), m.next(), m.next(), m.next(), m.next()}, kRows, width);
  for (const bool wide : {false, true}) {
    const auto angles = [&] { return nested(wide ? m.next_wide() : m.next()); };
    add(Rotary{nested(m.next()), nested(m.next()), angles(), angles(), 1, 1, wide, wide}, kRows,
        width / 2);
  }
  const Rows logits = m.next();
  float* statistics = floats(m.next_wide());
  add(CrossEntropy{floats(m.next_wide()), statistics, logits, kTargets.data(), -100, 0.1F}, kRows,
      width);
  add(CrossEntropyBackward{m.next(), logits, floats(m.next_wide()), statistics, kTargets.data(),
                           -100, 0.1F},
      kRows, width);
  for (const bool unpacks : {false, true}) {
    const Repack::Piece piece{m.next().data, (2 * width) + 1, width, 0, 0};
    add(Repack{m.next_wide(), Element::f32, unpacks, 0.5F, 1, {piece}}, 3 * tiles(width), kTile);
  }
  add(Sum{m.next_wide().data, Element::f32, 3, width, 2, {m.next().data, m.next().data}},
      tiles(width), kTile);
  return launches;
}

template <class T>
void compare(Element element, float tolerance) {
  const Index width = GENERATE(2, 27, 64, 256, 1031, 4100);
  const Index shift = GENERATE(0, 1);
  CAPTURE(width, shift);
  Matrices<T> on_cpu(width, shift);
  Matrices<T> on_gpu(width, shift);
  for (const Launch& launch : every_kernel(on_cpu, element, width))
    run_on_cpu(launch, 0, launch.tasks);
  for (const Launch& launch : every_kernel(on_gpu, element, width)) run_on_gpu(launch, nullptr);
  CHECK(std::ranges::equal(on_cpu.numbers(), on_gpu.numbers(), [=](float a, float b) {
    return std::abs(a - b) <= 1e-6F + (tolerance * std::abs(a));
  }));
}

}  // namespace

TEST_CASE("a GPU's teams compute what the CPU does, in f32") {
  compare<float>(Element::f32, 1e-5F);
}
TEST_CASE("a GPU's teams compute what the CPU does, in bf16") {
  compare<Bfloat16>(Element::bf16, 8e-3F);
}

}  // namespace regraft::impl::kernels
