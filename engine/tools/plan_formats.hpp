// A plan for people, for programs and for trace viewers. Each says that it is a prediction.
#pragma once

#include <string>

#include "tools/plan.hpp"

namespace regraft::impl {

std::string to_table(const Plan& plan);
std::string to_json(const Plan& plan);
/// In the JSON trace format that Perfetto opens.
std::string to_trace(const Plan& plan);

}  // namespace regraft::impl
