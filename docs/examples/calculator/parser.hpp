// The front end. Each line is `NAME = EXPRESSION` or `print EXPRESSION`. An expression has numbers,
// names, `read`, parentheses, `+`, `-` and `*`.
#pragma once

#include <istream>
#include <regraft/regraft.hpp>
#include <string>

/// Each node is tagged with its line. Throws a `regraft::Error`.
regraft::Graph parse(std::istream& source, const std::string& file, const regraft::RuleSet& rules);
