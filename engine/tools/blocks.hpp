// A model repeats one block, so its step with fewer of them tells much of the whole.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "ir/module.hpp"

namespace regraft::impl {

/// The members of the model's longest list of modules, such as "model.layers.3", in their order.
std::vector<std::string> find_blocks(const Graph& step);

/// The module with only `depth` of its last graph's blocks, half from each end. Nothing if more
/// than one value passes from block to block. With several `stages`, each gets as many blocks.
std::optional<Module> shortened(const Module& module, std::size_t depth, std::size_t stages);

}  // namespace regraft::impl
