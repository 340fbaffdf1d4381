#include "executor/recipe.hpp"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <set>
#include <utility>

#include "ops/literals.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::runtime {
namespace {

std::vector<const void*> places_of(const std::vector<at::Tensor>& weights) {
  std::vector<const void*> places;
  places.reserve(2 * weights.size());
  for (const at::Tensor& weight : weights)
    places.insert(places.end(), {weight.storage().unsafeGetStorageImpl(), weight.const_data_ptr()});
  return places;
}

/// A graph may have been traced for other strides than the weight has.
at::Tensor laid_out(const at::Tensor& weight, const Term& type) {
  if (mismatch(weight, type)) return weight;  // which the program will say
  const auto* declared = type.as<TensorType>().strides.get<List>();
  if (declared == nullptr) return weight.contiguous();
  std::vector<std::int64_t> strides;
  for (const Term& stride : *declared) {
    if (!stride.is<std::int64_t>()) return weight;
    strides.push_back(stride.as<std::int64_t>());
  }
  return weight.strides().equals(strides) ? weight : copy_with_strides(weight, strides);
}

}  // namespace

Recipe::Recipe(const Module& module)
    : text_(print(module)), program_(module, module.graphs.back()) {}

Stack Recipe::compute(const std::vector<at::Tensor>& weights) const {
  const c10::InferenceMode ordinary_tensors(false);
  const c10::AutoGradMode no_gradients(false);
  const std::vector<Destination>& declared = program_.routine(false).inputs;
  Stack inputs(weights.begin(), weights.end());
  for (std::size_t i = 0; i < std::min(weights.size(), declared.size()); ++i)
    inputs[i] = laid_out(weights[i], declared[i].type);
  CommContext alone;
  return program_.forward(std::move(inputs), alone);
}

std::shared_ptr<const HeldResults::Entry> HeldResults::find(const Request& request) {
  const std::vector<const void*> places = places_of(request.weights);
  const auto key = std::tie(places, request.recipe->text());
  std::unique_lock alone(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  std::shared_ptr<const Entry> entry = found->second;
  alone.unlock();
  if (std::ranges::equal(entry->watches, request.weights, &WriteWatch::holds)) return entry;
  alone.lock();
  const auto stale = entries_.extract(Key(key));
  alone.unlock();
  return nullptr;
}

Stack HeldResults::fetch(const std::vector<Request>& requests) {
  std::vector<std::shared_ptr<const Entry>> found;
  found.reserve(requests.size());
  for (const Request& request : requests) found.push_back(find(request));
  if (const auto missing = std::ranges::count(found, nullptr)) {
    prune();
    std::vector<Entry> entries(requests.size());
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const auto& [recipe, weights] = requests[i];
      entries[i] = found[i] ? *found[i]
                            : Entry{std::vector<WriteWatch>(weights.begin(), weights.end()),
                                    recipe->compute(weights)};
    }
    // Only now, as reading for one recipe may have tripped the watch of another.
    for (std::size_t i = 0; i < requests.size(); ++i) {
      for (WriteWatch& watch : entries[i].watches) watch.arm();
      auto other = found[i] = std::make_shared<const Entry>(std::move(entries[i]));
      const std::scoped_lock alone(mutex_);
      entries_[{places_of(requests[i].weights), requests[i].recipe->text()}].swap(other);
    }
    const std::scoped_lock alone(mutex_);
    computations_ += missing;
  }
  Stack results;
  for (const auto& entry : found)
    results.insert(results.end(), entry->results.begin(), entry->results.end());
  return results;
}

void HeldResults::prune(const void* storage) {
  std::vector<std::shared_ptr<const Entry>> spent;
  const std::scoped_lock alone(mutex_);
  std::erase_if(entries_, [&](const auto& item) {
    const bool goes = std::ranges::any_of(item.second->watches, &WriteWatch::is_spent) ||
                      (storage != nullptr && std::ranges::count(std::get<0>(item.first), storage));
    if (goes) spent.push_back(item.second);
    return goes;
  });
}

void HeldResults::clear() {
  decltype(entries_) spent;
  const std::scoped_lock alone(mutex_);
  spent.swap(entries_);
}

std::size_t HeldResults::bytes() const {
  const std::scoped_lock alone(mutex_);
  std::set<const c10::StorageImpl*> seen;
  std::size_t total = 0;
  for (const auto& [key, entry] : entries_) {
    for (const c10::IValue& result : entry->results) {
      if (!result.isTensor() || !result.toTensor().defined()) continue;
      const at::Tensor& tensor = result.toTensor();
      if (!tensor.has_storage()) {
        total += tensor.numel() * tensor.itemsize();
      } else if (seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
        total += tensor.storage().nbytes();
      }
    }
  }
  return total;
}

std::size_t HeldResults::computations() const {
  const std::scoped_lock alone(mutex_);
  return computations_;
}

}  // namespace regraft::impl::runtime
