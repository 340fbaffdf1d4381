// What each kernel is given. A job is split into independent tasks, usually one for each row.
// tasks.hpp says what a task computes, alike for a CPU and for a GPU.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/elements.hpp"

namespace regraft::impl::kernels {

using Index = std::int64_t;

/// A matrix whose rows are contiguous, and `stride` elements apart.
struct Rows {
  void* data;
  Index stride;
};

struct RmsNorm {
  Rows out, x, weight;
  float eps;
};

/// Task t takes `rows_each` rows, and adds up their part of the weight's gradient in row t of
/// `partial`, which holds floats or is null. No sum depends on the order in which tasks run.
struct RmsNormBackward {
  Rows dx, partial, dy, x, weight;
  float eps;
  Index rows, rows_each;
};

struct SwiGlu {
  Rows out, gate, up;
};

struct SwiGluBackward {
  Rows dgate, dup, dy, gate, up;
};

/// Rows under three indices, the last of which changes fastest from task to task.
struct NestedRows {
  void* data;
  Index outer, middle, inner;
};

/// Its width is half a row.
struct Rotary {
  NestedRows out, x, cos, sin;
  Index middle_count, inner_count;
  /// Applies the transposed map, which is the backward.
  bool transposed;
  /// The cosines and sines are floats, whatever x is.
  bool wide_angles;
};

/// `statistics` has a row's maximum, and the logarithm of its sum of exponentials less that.
struct CrossEntropy {
  float *losses, *statistics;
  Rows logits;
  const Index* targets;
  Index ignored;
  float smoothing;
};

struct CrossEntropyBackward {
  Rows dlogits, logits;
  const float *dlosses, *statistics;
  const Index* targets;
  Index ignored;
  float smoothing;
};

/// Copies between contiguous tensors and a matrix, whose row i holds part i of each in turn. A task
/// is one tile of one part.
struct Repack {
  struct Piece {
    void* data;
    /// Elements of the tensor and of each part, and where its parts start in their rows.
    Index count, part_size, column;
    Index first_task;
  };
  /// So that a job fits among a GPU kernel's arguments.
  static constexpr int kMostPieces = 64;

  Rows buffer;
  Element buffer_element;
  bool unpacks;
  float scale;
  int piece_count;
  Piece pieces[kMostPieces];  // NOLINT(*-c-arrays): std::array has no functions for a GPU
};

/// Adds up the parts in their order and divides. `out` may be the first. A task is one tile.
struct Sum {
  static constexpr int kMostParts = 256;

  void* out;
  Element out_element;
  float divisor;
  Index count;
  int part_count;
  const void* parts[kMostParts];  // NOLINT(*-c-arrays)
};

/// The width of a task of `Repack` and `Sum`.
inline constexpr Index kTile = 2048;

struct Launch {
  std::variant<RmsNorm, RmsNormBackward, SwiGlu, SwiGluBackward, Rotary, CrossEntropy,
               CrossEntropyBackward, Repack, Sum>
      job;
  Element element;
  Index tasks;
  /// The elements in a row.
  Index width;
};

/// Runs these tasks on this thread, with the widest vectors that the CPU has.
void run_on_cpu(const Launch& launch, Index begin, Index end);

/// Enqueues all tasks on a `cudaStream_t` of the current device. Gives CUDA's complaint, or null.
const char* run_on_gpu(const Launch& launch, void* stream);

}  // namespace regraft::impl::kernels
