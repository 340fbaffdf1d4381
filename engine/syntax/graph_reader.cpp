#include "syntax/graph_reader.hpp"

#include <algorithm>
#include <utility>

#include "ir/partial_types.hpp"
#include "ir/text.hpp"
#include "ir/verifier.hpp"
#include "syntax/graph_lines.hpp"

namespace regraft::impl {
namespace {

constexpr std::size_t kShortLine = 24;  // bytes

class Lines {
 public:
  explicit Lines(Where text) : rest_(text) {}

  bool done() const { return rest_.empty(); }
  Where rest() const { return rest_; }
  Where take() {
    const Where line = rest_.substr(0, rest_.find('\n'));
    rest_.remove_prefix(std::min(line.size() + 1, rest_.size()));
    return line;
  }

 private:
  Where rest_;
};

Graph::Header read_header(const HeaderLine& line) {
  Graph::Header header{std::string(line.name)};
  for (const Item& property : line.properties) {
    const std::string value = to_string(property.term);
    if (property.label == "stage" && find_stage(value)) {
      header.stage = find_stage(value);
    } else if (property.label == "strides" && value == "exact") {
      header.exact_strides = true;
    } else {
      throw Fault(property.label, concat("unknown property ", property.label, "=", value),
                  concat("a graph can have strides=exact and stage=", join(kStageNames, "|")));
    }
  }
  return header;
}

/// Builds one graph from the lines between its braces.
class BodyReader {
 public:
  BodyReader(const HeaderLine& header, const Module& module, Lines& lines)
      : module_(module), lines_(lines), name_(header.name), graph_(read_header(header)) {}

  Graph read() && {
    // Room for the whole file and its rewriting, so that the arenas need not move. Pages that stay
    // untouched cost nothing.
    if (module_.graphs.empty()) graph_.reserve(lines_.rest().size() / kShortLine);
    while (!lines_.done()) {
      BodyLine line = parse_body_line(lines_.take(), [this](Where name) { return resolve(name); });
      if (auto* node = std::get_if<NodeLine>(&line)) add(*node);
      if (!std::holds_alternative<ClosingLine>(line)) continue;
      if (const auto fault = verify(graph_, *module_.dialects)) {
        throw Fault(fault->node ? places_[fault->node.index] : name_, fault->message);
      }
      return std::move(graph_);
    }
    throw Fault(name_, concat("graph '", name_, "' has no closing '}'"));
  }

 private:
  ValueId resolve(Where name) const {
    if (const ValueId value = graph_.find_value(name.substr(1))) return value;
    if (lines_.rest().find(concat(" ", name, " =")) != Where::npos) {
      throw Fault(name, concat(name, " is used before its definition"));
    }
    std::vector<std::string> names;
    for (const NodeId node : graph_.nodes()) names.push_back(describe(graph_, node));
    throw Fault(name, concat(name, " is not defined"), suggest(name, names));
  }

  void add(NodeLine& line) {
    const Dialects& dialects = *module_.dialects;
    const Operator* op =
        line.role == Role::call ? dialects.find_operator(line.op) : &dialects.structural(line.role);
    if (op == nullptr) throw unknown_operator(dialects, line.op);
    if (line.types.size() != line.results.size()) {
      throw Fault(line.types[0].where,
                  concat("this line has ", counted(line.results.size(), "result"), " but ",
                         counted(line.types.size(), "type")));
    }
    if (line.role == Role::output) line.arguments = {{line.op, {}, terms(line.arguments)}};

    const auto given = bind(*op, line);
    List arguments;
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Parameter& parameter = op->parameters[i];
      arguments.push_back(given[i] ? normalized(parameter.kind, line.arguments[*given[i]].term)
                                   : parameter.fallback.value_or(Term()));
    }
    const NodeId node = graph_.insert(*op, arguments, terms(line.types));
    places_.push_back(line.op);
    name_results(node, line.results);
    if (!line.tags.empty()) graph_.set_tags(node, read_tags(line.tags));

    // `verify` would find these too, but only here is the place of each argument at hand.
    if (const auto fault = verify_signature(graph_, node, dialects)) {
      const auto argument = fault->parameter ? given[*fault->parameter] : std::nullopt;
      const Where types = line.types.empty() ? line.op : line.types[0].where;
      throw Fault(argument ? line.arguments[*argument].where : types, fault->message);
    }
    for (const Item& argument : line.arguments) require_known_graphs(argument.term, argument.where);
  }

  static List terms(const std::vector<Item>& items) {
    List all;
    for (const Item& item : items) all.push_back(item.term);
    return all;
  }

  static std::vector<std::optional<std::size_t>> bind(const Operator& op, const NodeLine& line) {
    std::vector<std::string_view> labels;
    labels.reserve(line.arguments.size());
    for (const Item& argument : line.arguments) labels.push_back(argument.label);
    try {
      return bind_arguments(op, labels);
    } catch (const CallError& error) {
      throw Fault(error.argument ? line.arguments[*error.argument].where : line.op, error.what(),
                  error.hint);
    }
  }

  void name_results(NodeId node, const std::vector<Where>& names) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      const Where name = names[i].substr(1);
      if (graph_.find_value(name)) throw Fault(names[i], concat(names[i], " is already defined"));
      graph_.set_name(graph_.result(node, i), name);
    }
  }

  static Tags read_tags(const std::vector<Item>& items) {
    if (items.size() > Tags::kMost) {
      throw Fault(items[0].where, concat("a node has at most ", Tags::kMost, " tags"));
    }
    Tags tags;
    for (const Item& tag : items) {
      if (!tags.get(tag.label).is<None>()) throw Fault(tag.label, "this tag is given twice");
      if (!Tags::can_hold(tag.term)) throw Fault(tag.label, "a tag holds literals, not values");
      tags = tags.with(std::string(tag.label), tag.term);
    }
    return tags;
  }

  void require_known_graphs(const Term& argument, Where where) const {
    if (const auto* items = argument.get<List>()) {
      for (const Term& item : *items) require_known_graphs(item, where);
    }
    const auto* graph = argument.get<GraphName>();
    if (graph != nullptr && module_.find_graph(graph->name) == nullptr) {
      throw Fault(where, concat("no graph named '", graph->name, "' comes before this one"));
    }
  }

  const Module& module_;
  Lines& lines_;
  Where name_;
  Graph graph_;
  std::vector<Where> places_;  // of each node
};

void read_version(Lines& lines) {
  const Where start = lines.rest().substr(0, 0);
  while (!lines.done()) {
    const OuterLine line = parse_outer_line(lines.take());
    if (std::holds_alternative<std::monostate>(line)) continue;
    const auto* version = std::get_if<VersionLine>(&line);
    if (version == nullptr) break;
    if (version->number == kGraphFormat) return;
    throw Fault(version->number, concat("this file has format ", version->number,
                                        ", but this regraft reads format ", kGraphFormat));
  }
  throw Fault(start, concat("a graph file starts with 'regraft ", kGraphFormat, "'"));
}

}  // namespace

Module read_module(const Sources& sources, std::string_view text,
                   std::shared_ptr<const Dialects> dialects) try {
  const auto own = std::make_shared<Dialects>(std::move(dialects));
  Module module;
  module.dialects = own;
  Lines lines(text);
  read_version(lines);
  while (!lines.done()) {
    OuterLine line = parse_outer_line(lines.take());
    if (auto* op = std::get_if<OperatorSyntax>(&line)) {
      // What a loaded dialect says about an operator wins over the copy in a graph file.
      if (own->find_operator(op->op.name) != nullptr) op->op.traits = {};
      module.operators.push_back(&declare(*own, std::move(*op)));
    } else if (const auto* words = std::get_if<WordsSyntax>(&line)) {
      declare(*own, *words);
      for (const auto& word : words->words) module.words.push_back(own->find_word(word.name));
    } else if (const auto* header = std::get_if<HeaderLine>(&line)) {
      if (module.find_graph(header->name) != nullptr) {
        throw Fault(header->name, concat("there is already a graph named '", header->name, "'"));
      }
      try {
        module.graphs.push_back(BodyReader(*header, module, lines).read());
      } catch (const ArithmeticError& error) {
        throw Fault(header->name, concat("in a type of this graph, ", error.what()));
      }
    } else if (const auto* version = std::get_if<VersionLine>(&line)) {
      throw Fault(version->number, "the version stands once, on the first line");
    }
  }
  if (module.graphs.empty()) throw Fault(text.substr(0, 0), "this file holds no graph");
  if (text.find('?') != Where::npos) number_unknown_sizes(module);
  return module;
} catch (const Fault& fault) {
  throw Error(sources.diagnose(fault));
}

std::string find_declaration(const Sources& sources, std::string_view text,
                             std::string_view op) try {
  std::string needed;
  Lines lines(text);
  read_version(lines);
  while (!lines.done()) {
    const Where raw = lines.take();
    const OuterLine line = parse_outer_line(raw);
    if (std::holds_alternative<HeaderLine>(line)) break;
    if (std::holds_alternative<WordsSyntax>(line)) needed += concat(raw, "\n");
    const auto* declared = std::get_if<OperatorSyntax>(&line);
    if (declared != nullptr && declared->op.name == op) return concat(needed, raw);
  }
  return {};
} catch (const Fault& fault) {
  throw Error(sources.diagnose(fault));
}

}  // namespace regraft::impl
