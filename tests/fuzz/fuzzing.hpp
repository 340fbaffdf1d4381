// What the fuzz targets share. Any input may be refused with an `Error`. One that is accepted
// must be rewritten to a graph that reads back to itself.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

#include "support/fixtures.hpp"
#include "syntax/formatter.hpp"
#include "syntax/graph_printer.hpp"
#include "tools/explain.hpp"

namespace regraft::impl::testing {

inline void rewrite_or_refuse(const std::string& text, const RuleSet& rules) {
  std::string printed;
  error_of([&] {
    Module module = read(text, &rules);
    rewrite(module, rules);
    printed = print(module);
  });
  if (!printed.empty() && print(read(printed, &rules)) != printed) std::abort();
}

/// What the formatter accepts, it must accept again and leave alone.
inline void format_or_refuse(std::string bytes) {
  Sources sources;
  std::string formatted;
  try {
    formatted = format_rules(sources.add("in.rules", std::move(bytes)));
  } catch (const Fault&) {
    return;
  }
  if (format_rules(formatted) != formatted) std::abort();
}

/// Loads the input as a file of this name, after `preface`, and applies it to a fixed graph.
inline int fuzz_file(const std::string& name, const std::string& preface, const std::uint8_t* data,
                     std::size_t size) {
  static const std::string graph = graph_file(R"(
    %w = param "w" : f32[2, 2]
    %x = input : f32[s0, 2]
    %t = aten.t(%w) : f32[2, 2]
    %m = aten.mm(%x, %t) : f32[s0, 2]
    %a = aten.neg(%m) : f32[s0, 2]
    %r = aten.rand_like(%a) : f32[s0, 2]
    %b = aten.neg(%a) : f32[s0, 2]
    %z = aten.zero_(%r) : f32[s0, 2]
    %y = aten.add.Tensor(%b, 1) : f32[s0, 2]
    %v, %i = aten.max.dim(%y, 1) : f32[s0], i64[s0]
    return %v, %z
  backward:
    %d = aten.view(%t, [2, 2]) : f32[2, 2]
    %n = aten.neg(%d) : f32[2, 2]
    grad %w = %n)");
  std::shared_ptr<const RuleSet> rules;
  error_of([&] {
    rules = load_files({{"main.rules", preface}, {name, std::string(data, data + size)}});
  });
  format_or_refuse(std::string(data, data + size));
  if (!rules) return 0;
  rewrite_or_refuse(graph, *rules);
  error_of([&] {
    Module module = read(graph, rules.get());
    if (!rules->rules.empty()) explain(module, *rules, {.rule = rules->rules.back().name});
  });
  return 0;
}

}  // namespace regraft::impl::testing
