// The arithmetic of every kernel, which a CPU and a GPU share.
//
// A team works on one task: a CPU's vector lanes, or a GPU's block of threads. It has
//   each(n, f)   calls f(i) for each i below n, in any order. The same member always gets one i.
//   sum(n, f), max(n, f)   reduce those calls, and tell all members
//   once(f)      calls f on one member
//   exp(x)       for an x that is not positive
//   tile()       gives room for `kTile` floats
//   require(c)   stops a GPU's kernel if c is false. A CPU's inputs are checked beforehand.
#pragma once

#include <cmath>

#include "kernels/jobs.hpp"

namespace regraft::impl::kernels {

template <class T>
REGRAFT_INLINE T* row(Rows rows, Index index) {
  return static_cast<T*>(rows.data) + (index * rows.stride);
}

REGRAFT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }

template <class T>
REGRAFT_INLINE float inverse_rms(auto team, const T* x, Index width, float eps) {
  const float squares = team.sum(width, [=](Index i) { return load(x[i]) * load(x[i]); });
  return 1 / sqrtf((squares / static_cast<float>(width)) + eps);
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const RmsNorm& job, Index task, Index width) {
  const T* x = row<T>(job.x, task);
  const T* weight = row<T>(job.weight, 0);
  T* out = row<T>(job.out, task);
  const float scale = inverse_rms(team, x, width, job.eps);
  team.each(width, [=](Index i) { store(out[i], load(x[i]) * scale * load(weight[i])); });
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const RmsNormBackward& job, Index task, Index width) {
  const T* weight = row<T>(job.weight, 0);
  float* partial = job.partial.data == nullptr ? nullptr : row<float>(job.partial, task);
  if (partial != nullptr) team.each(width, [=](Index i) { partial[i] = 0; });
  for (Index r = task * job.rows_each; r < least((task + 1) * job.rows_each, job.rows); ++r) {
    const T* x = row<T>(job.x, r);
    const T* dy = row<T>(job.dy, r);
    T* dx = row<T>(job.dx, r);
    const float scale = inverse_rms(team, x, width, job.eps);
    const auto unit = [=](Index i) { return load(x[i]) * scale; };
    const auto dunit = [=](Index i) { return load(dy[i]) * load(weight[i]); };
    const float along =
        team.sum(width, [=](Index i) { return dunit(i) * unit(i); }) / static_cast<float>(width);
    team.each(width, [=](Index i) { store(dx[i], (dunit(i) - (unit(i) * along)) * scale); });
    if (partial != nullptr) team.each(width, [=](Index i) { partial[i] += load(dy[i]) * unit(i); });
  }
}

REGRAFT_INLINE float sigmoid(auto team, float x) {
  const float small = team.exp(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const SwiGlu& job, Index task, Index width) {
  const T* gate = row<T>(job.gate, task);
  const T* up = row<T>(job.up, task);
  T* out = row<T>(job.out, task);
  team.each(width, [=](Index i) {
    store(out[i], load(gate[i]) * sigmoid(team, load(gate[i])) * load(up[i]));
  });
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const SwiGluBackward& job, Index task, Index width) {
  const T* gate = row<T>(job.gate, task);
  const T* up = row<T>(job.up, task);
  const T* dy = row<T>(job.dy, task);
  T* dgate = row<T>(job.dgate, task);
  T* dup = row<T>(job.dup, task);
  team.each(width, [=](Index i) {
    const float g = load(gate[i]);
    const float s = sigmoid(team, g);
    const float scaled = load(dy[i]) * s;
    store(dgate[i], scaled * load(up[i]) * (1 + (g * (1 - s))));
    store(dup[i], scaled * g);
  });
}

/// Element i of a row's first half turns with element i of its second.
template <class T>
REGRAFT_INLINE void run_task(auto team, const Rotary& job, Index task, Index width) {
  const Index inner = task % job.inner_count;
  const Index middle = task / job.inner_count % job.middle_count;
  const Index outer = task / job.inner_count / job.middle_count;
  const auto nested_row = [=](NestedRows rows) {
    return static_cast<T*>(rows.data) + (outer * rows.outer) + (middle * rows.middle) +
           (inner * rows.inner);
  };
  const Index half = width / 2;
  const T* x = nested_row(job.x);
  const T* cos = nested_row(job.cos);
  const T* first_sin = nested_row(job.sin) + (job.transposed ? half : 0);
  const T* second_sin = nested_row(job.sin) + (job.transposed ? 0 : half);
  const float sign = job.transposed ? -1 : 1;
  T* out = nested_row(job.out);
  team.each(half, [=](Index i) {
    const float a = load(x[i]);
    const float b = load(x[half + i]);
    store(out[i], (a * load(cos[i])) - (sign * b * load(first_sin[i])));
    store(out[half + i], (b * load(cos[half + i])) + (sign * a * load(second_sin[i])));
  });
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const CrossEntropy& job, Index task, Index width) {
  const T* logits = row<T>(job.logits, task);
  const Index target = job.targets[task];
  const bool counts = target != job.ignored;
  team.require(!counts || (target >= 0 && target < width));
  const float top = team.max(width, [=](Index i) { return load(logits[i]); });
  const float rest =
      logf(team.sum(width, [=](Index i) { return team.exp(load(logits[i]) - top); }));
  team.once([&] {
    job.losses[task] = counts ? rest - (load(logits[target]) - top) : 0;
    job.statistics[2 * task] = top;
    job.statistics[(2 * task) + 1] = rest;
  });
}

template <class T>
REGRAFT_INLINE void run_task(auto team, const CrossEntropyBackward& job, Index task, Index width) {
  const T* logits = row<T>(job.logits, task);
  T* dlogits = row<T>(job.dlogits, task);
  const Index target = job.targets[task];
  const float dloss = target == job.ignored ? 0 : job.dlosses[task];
  const float top = job.statistics[2 * task];
  const float rest = job.statistics[(2 * task) + 1];
  team.each(width, [=](Index i) {
    const float probability = team.exp(load(logits[i]) - top - rest);
    store(dlogits[i], (probability - (i == target ? 1.0F : 0.0F)) * dloss);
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
  const float scale = job.scale;
  with_type(job.buffer_element, [&](auto zero) {
    auto* packed = row<decltype(zero)>(job.buffer, part) + piece.column + offset;
    if (job.unpacks) {
      team.each(filled, [=](Index i) { store(own[i], load(packed[i]) * scale); });
    } else {
      team.each(filled, [=](Index i) { store(packed[i], load(own[i]) * scale); });
      team.each(length - filled, [=](Index i) { packed[filled + i] = zero; });
    }
  });
}

/// `T` is the parts' type. The running sums stay in the cache, so memory is read only once.
template <class T>
REGRAFT_INLINE void run_task(auto team, const Sum& job, Index task, Index /*width*/) {
  const Index start = task * kTile;
  const Index length = least(kTile, job.count - start);
  float* sums = team.tile();
  const T* first = static_cast<const T*>(job.parts[0]) + start;
  team.each(length, [=](Index i) { sums[i] = load(first[i]); });
  for (int which = 1; which < job.part_count; ++which) {
    const T* part = static_cast<const T*>(job.parts[which]) + start;
    team.each(length, [=](Index i) { sums[i] += load(part[i]); });
  }
  const float divisor = job.divisor;
  with_type(job.out_element, [&](auto zero) {
    auto* out = static_cast<decltype(zero)*>(job.out) + start;
    team.each(length, [=](Index i) { store(out[i], sums[i] / divisor); });
  });
}

}  // namespace regraft::impl::kernels
