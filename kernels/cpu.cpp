// Runs tasks on a CPU. The compiler vectorises them once for each instruction set, and the loader
// picks the version that this CPU can run.
#include <array>
#include <limits>
#include <numbers>

#include "kernels/tasks.hpp"

#if defined(__x86_64__) && !defined(__clang__)
#define REGRAFT_VECTORISED \
  [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define REGRAFT_VECTORISED [[gnu::flatten]]
#endif

namespace regraft::impl::kernels {
namespace {

struct Lanes {
  static void map(Index count, auto* out, const auto& f, const auto*... in) {
    each(count, [=](Index i) { store(out[i], f(load(in[i])...)); });
  }
  template <class T>
  static void map(Index count, Pair<T*> out, const auto& f, const auto*... in) {
    each(count, [=](Index i) {
      const auto [first, second] = f(load(in[i])...);
      store(out.first[i], first);
      store(out.second[i], second);
    });
  }
  static float sum(Index count, const auto& f, const auto*... in) {
    const auto term = [=](Index i) { return f(load(in[i])...); };
    return reduce(count, 0, term, [](float a, float b) { return a + b; });
  }
  static float max(Index count, const auto* in) {
    const auto term = [=](Index i) { return load(in[i]); };
    return reduce(count, -std::numeric_limits<float>::infinity(), term,
                  [](float a, float b) { return a < b ? b : a; });
  }
  static void once(const auto& body) { body(); }
  static void require(bool /*checked*/) {}
  float* tile() const { return room; }

  /// The C library's cannot be vectorised. This is 2^n times a Taylor series of the remainder.
  static float exp(float x) {
    constexpr float kLowest = -87;
    constexpr float kRounder = 0x1.8p23F;  // a sum with this has its integer in the lowest bits
    constexpr float kLn2High = 0.693359375F;
    constexpr float kLn2Low = -2.12194440e-4F;
    const float shifted = (x * std::numbers::log2e_v<float>)+kRounder;
    const float n = shifted - kRounder;
    const float r = (x - (n * kLn2High)) - (n * kLn2Low);
    float series = 1.0F / 720;
    for (const float next : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
      series = (series * r) + next;
    const auto power = reinterpreted<float>((reinterpreted<std::uint32_t>(shifted) + 127U) << 23U);
    return x < kLowest ? 0 : series * power;
  }

  static void each(Index count, const auto& body) {
#pragma omp simd
    for (Index i = 0; i < count; ++i) body(i);
  }

  /// With a fixed number of running results, the order of a sum is the same on every CPU.
  static float reduce(Index count, float neutral, const auto& term, const auto& combine) {
    constexpr Index kRunning = 64;
    std::array<float, kRunning> results;
    results.fill(neutral);
    float* running = results.data();
    Index start = 0;
    const auto add = [&](Index i) { running[i] = combine(running[i], term(start + i)); };
    for (; start + kRunning <= count; start += kRunning) each(kRunning, add);
    each(count - start, add);
#pragma GCC unroll 6
    for (Index half = kRunning / 2; half > 0; half /= 2)
      each(half, [=](Index i) { running[i] = combine(running[i], running[half + i]); });
    return running[0];
  }

  float* room;
};

template <class Job>
REGRAFT_VECTORISED void run_tasks(const Job& job, const Launch& launch, Index begin, Index end) {
  std::array<float, kTile> room;
  with_type(launch.element, [&](auto zero) {
    for (Index task = begin; task < end; ++task)
      run_task<decltype(zero)>(Lanes{room.data()}, job, task, launch.width);
  });
}

}  // namespace

void run_on_cpu(const Launch& launch, Index begin, Index end) {
  std::visit([&](const auto& job) { run_tasks(job, launch, begin, end); }, launch.job);
}

}  // namespace regraft::impl::kernels
