// The arithmetic of every kernel, which a CPU and a GPU share.
//
// A team works on one task: a CPU's vector lanes, or some of a GPU's threads. It alone touches the
// rows, so that it can move as many elements at once as its device likes. It has
//   map(n, out, f, in...)   sets out[i] to f(in[i]...) for each i below n. Both may be a `Pair`.
//   sum(n, f, in...), max(n, in)   reduce such calls, and tell all members
//   once(f)      calls f on one member
//   exp(x)       for an x that is not positive
//   tile()       gives room for `kTile` floats
//   require(c)   stops a GPU's kernel if c is false. A CPU's inputs are checked beforehand.
#pragma once

#include <cmath>

#include "kernels/jobs.hpp"

namespace regraft::impl::kernels {

template <class T>
struct Pair {
  T first, second;
};

template <class T>
REGRAFT_INLINE T* row(Rows rows, Index index) {
  return static_cast<T*>(rows.data) + (index * rows.stride);
}

REGRAFT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }

template <class T>
REGRAFT_INLINE float inverse_rms(auto team, const T* x, Index width, float eps) {
  const float squares = team.sum(width, [](float x) { return x * x; }, x);
  return 1 / sqrtf((squares / static_cast<float>(width)) + eps);
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const RmsNorm& job, Index task, Index width) {
  const T* x = row<T>(job.x, task);
  const float scale = inverse_rms(team, x, width, job.eps);
  team.map(
      width, row<T>(job.out, task), [=](float x, float weight) { return x * scale * weight; }, x,
      row<T>(job.weight, 0));
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const RmsNormBackward& job, Index task, Index width) {
  const T* weight = row<T>(job.weight, 0);
  float* partial = job.partial.data == nullptr ? nullptr : row<float>(job.partial, task);
  if (partial != nullptr) team.map(width, partial, [] { return 0.0F; });
  for (Index r = task * job.rows_each; r < least((task + 1) * job.rows_each, job.rows); ++r) {
    const T* x = row<T>(job.x, r);
    const T* dy = row<T>(job.dy, r);
    const float scale = inverse_rms(team, x, width, job.eps);
    const auto term = [=](float x, float dy, float weight) { return dy * weight * (x * scale); };
    const float along = team.sum(width, term, x, dy, weight) / static_cast<float>(width);
    const auto dx = [=](float x, float dy, float weight) {
      return ((dy * weight) - (x * scale * along)) * scale;
    };
    team.map(width, row<T>(job.dx, r), dx, x, dy, weight);
    const auto add = [=](float total, float x, float dy) { return total + (dy * (x * scale)); };
    if (partial != nullptr) team.map(width, partial, add, partial, x, dy);
  }
}

REGRAFT_INLINE float sigmoid(auto team, float x) {
  const float small = team.exp(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const SwiGlu& job, Index task, Index width) {
  const auto out = [=](float gate, float up) { return gate * sigmoid(team, gate) * up; };
  team.map(width, row<T>(job.out, task), out, row<T>(job.gate, task), row<T>(job.up, task));
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const SwiGluBackward& job, Index task, Index width) {
  const auto gradients = [=](float dy, float gate, float up) {
    const float s = sigmoid(team, gate);
    return Pair<float>{dy * s * up * (1 + (gate * (1 - s))), dy * s * gate};
  };
  team.map(width, Pair<T*>{row<T>(job.dgate, task), row<T>(job.dup, task)}, gradients,
           row<T>(job.dy, task), row<T>(job.gate, task), row<T>(job.up, task));
}

/// Element i of a row's first half turns with element i of its second.
template <class T>
REGRAFT_INLINE void run_task(auto team, const Rotary& job, Index task, Index half) {
  const Index inner = task % job.inner_count;
  const Index middle = task / job.inner_count % job.middle_count;
  const Index outer = task / job.inner_count / job.middle_count;
  const auto nested_row = [=](auto zero, NestedRows rows) {
    return static_cast<decltype(zero)*>(rows.data) + (outer * rows.outer) + (middle * rows.middle) +
           (inner * rows.inner);
  };
  const float sign = job.transposed ? -1 : 1;
  const auto turned = [=](float a, float b, float cos_a, float cos_b, float sin_a, float sin_b) {
    return Pair<float>{(a * cos_a) - (sign * b * sin_a), (b * cos_b) + (sign * a * sin_b)};
  };
  const T* x = nested_row(T(), job.x);
  T* out = nested_row(T(), job.out);
  const auto turn = [&](auto angle) {
    const auto* cos = nested_row(angle, job.cos);
    const auto* sin = nested_row(angle, job.sin);
    team.map(half, Pair<T*>{out, out + half}, turned, x, x + half, cos, cos + half,
             sin + (job.transposed ? half : 0), sin + (job.transposed ? 0 : half));
  };
  job.wide_angles ? turn(float()) : turn(T());
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const CrossEntropy& job, Index task, Index width) {
  const T* logits = row<T>(job.logits, task);
  const Index target = job.targets[task];
  const bool counts = target != job.ignored;
  team.require(!counts || (target >= 0 && target < width));
  const float top = team.max(width, logits);
  const float rest = logf(team.sum(width, [=](float x) { return team.exp(x - top); }, logits));
  const float smoothing = job.smoothing;
  const float below =
      smoothing == 0 ? 0 : team.sum(width, [=](float x) { return x - top; }, logits);
  const float spread = smoothing * below / static_cast<float>(width);
  team.once([&] {
    job.losses[task] =
        counts ? rest - ((1 - smoothing) * (load(logits[target]) - top)) - spread : 0;
    job.statistics[2 * task] = top;
    job.statistics[(2 * task) + 1] = rest;
  });
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const CrossEntropyBackward& job, Index task, Index width) {
  const T* logits = row<T>(job.logits, task);
  T* dlogits = row<T>(job.dlogits, task);
  const Index target = job.targets[task];
  const bool counts = target != job.ignored;
  team.require(!counts || (target >= 0 && target < width));
  const float dloss = counts ? job.dlosses[task] : 0;
  const float top = job.statistics[2 * task];
  const float rest = job.statistics[(2 * task) + 1];
  const float spread = job.smoothing / static_cast<float>(width);
  const auto excess = [=](float logit) { return team.exp(logit - top - rest) - spread; };
  team.map(width, dlogits, [=](float logit) { return excess(logit) * dloss; }, logits);
  team.once([&] {
    if (counts)
      store(dlogits[target], (excess(load(logits[target])) - (1 - job.smoothing)) * dloss);
  });
}

/// `T` is the tensors' type.
template <class T>
REGRAFT_INLINE void run_task(auto team, const Repack& job, Index task, Index /*width*/) {
  int which = job.piece_count - 1;
  while (job.pieces[which].first_task > task) --which;
  const Repack::Piece& piece = job.pieces[which];
  const Index tiles = (piece.part_size + kTile - 1) / kTile;
  const Index part = (task - piece.first_task) / tiles;
  const Index offset = (task - piece.first_task) % tiles * kTile;
  const Index length = least(kTile, piece.part_size - offset);
  const Index start = least((part * piece.part_size) + offset, piece.count);
  const Index filled = least(length, piece.count - start);
  T* own = static_cast<T*>(piece.data) + start;
  const auto scaled = [scale = job.scale](float x) { return x * scale; };
  with_type(job.buffer_element, [&](auto zero) {
    auto* packed = row<decltype(zero)>(job.buffer, part) + piece.column + offset;
    if (job.unpacks) {
      team.map(filled, own, scaled, packed);
    } else {
      team.map(filled, packed, scaled, own);
      team.map(length - filled, packed + filled, [] { return 0.0F; });
    }
  });
}

/// `T` is the parts' type. The running sums stay in the cache, so memory is read only once.
template <class T>
REGRAFT_INLINE void run_task(auto team, const Sum& job, Index task, Index /*width*/) {
  const Index start = task * kTile;
  const Index length = least(kTile, job.count - start);
  const auto part = [&](int which) { return static_cast<const T*>(job.parts[which]) + start; };
  float* sums = team.tile();
  team.map(length, sums, [](float x) { return x; }, part(0));
  for (int which = 1; which < job.part_count; ++which)
    team.map(length, sums, [](float sum, float x) { return sum + x; }, sums, part(which));
  const auto mean = [divisor = job.divisor](float sum) { return sum / divisor; };
  with_type(job.out_element, [&](auto zero) {
    team.map(length, static_cast<decltype(zero)*>(job.out) + start, mean, sums);
  });
}

}  // namespace regraft::impl::kernels
