// Graphs that compute from weights alone, and their results for as long as the weights stay.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "executor/program.hpp"
#include "executor/write_watch.hpp"

namespace regraft::impl::runtime {

/// A pure graph, whose results share no memory with its inputs.
class Recipe {
 public:
  /// Of the module's last graph.
  explicit Recipe(const Module& module);

  /// That of a graph file. Recipes with one text compute the same.
  const std::string& text() const { return text_; }

  /// The results serve in and outside inference mode.
  Stack compute(const std::vector<at::Tensor>& weights) const;

 private:
  std::string text_;
  Program program_;
};

struct Request {
  const Recipe* recipe;
  std::vector<at::Tensor> weights;
};

/// Graphs that ask for one recipe on the same weights get the same tensors, which they must not
/// write. Several threads may use it.
class HeldResults {
 public:
  /// The results of each request in turn. It computes those whose weights are new or have changed.
  Stack fetch(const std::vector<Request>& requests);

  /// Frees the results whose weights have been written or freed, or lie in this storage.
  void prune(const void* storage = nullptr);
  void clear();

  std::size_t bytes() const;
  /// How often a recipe has been computed.
  std::size_t computations() const;

 private:
  struct Entry {
    std::vector<WriteWatch> watches;
    Stack results;
  };
  /// Where the weights lie, and the recipe's text.
  using Key = std::tuple<std::vector<const void*>, std::string>;

  /// Null unless it is up to date.
  std::shared_ptr<const Entry> find(const Request& request);

  /// No tensor is computed or freed under it, as both may run Python.
  mutable std::mutex mutex_;
  std::map<Key, std::shared_ptr<const Entry>, std::less<>> entries_;
  std::size_t computations_ = 0;
};

}  // namespace regraft::impl::runtime
