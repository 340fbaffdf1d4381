// The engine's whole C++ interface, but for the Boost.Graph adaptor.
#pragma once

#include "regraft/builder.hpp"
#include "regraft/diagnostic.hpp"
#include "regraft/graph.hpp"
#include "regraft/rule_set.hpp"
