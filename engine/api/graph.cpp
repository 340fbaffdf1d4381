#include <algorithm>

#include "api/access.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft {

using impl::Access;

namespace {

std::span<const Edge> edges_at(const std::vector<Edge>& sorted, std::size_t Edge::* end,
                               std::size_t position, std::size_t count) {
  if (position >= count) impl::misuse("the graph has no node at position ", position);
  return std::ranges::equal_range(sorted, position, {}, end);
}

}  // namespace

std::string Value::name() const { return std::string(graph_->name({index_})); }
Term Value::type() const { return Access::wrap(graph_, graph_->type({index_})); }
Node Value::definition() const { return Access::wrap(graph_, graph_->definition({index_})); }
std::size_t Value::index() const { return graph_->result_index({index_}); }

std::vector<Node> Value::users() const {
  std::vector<Node> all;
  for (const impl::UseId use : graph_->uses({index_}))
    all.push_back(Access::wrap(graph_, graph_->user(use)));
  std::ranges::sort(all, [this](const Node& a, const Node& b) {
    return graph_->precedes({Access::index(a)}, {Access::index(b)});
  });
  return all;
}

std::string Node::op() const { return graph_->op({index_}).name; }
std::string Node::text() const { return print(*graph_, {index_}); }

std::vector<Term> Node::arguments() const {
  return Access::wrap(graph_, graph_->arguments({index_})).items();
}

std::vector<Value> Node::results() const {
  std::vector<Value> all;
  for (const impl::ValueId value : graph_->results({index_}))
    all.push_back(Access::wrap(graph_, value));
  return all;
}

Tags Node::tags() const {
  const impl::Tags own = graph_->tags({index_});
  Tags all;
  for (const impl::Term& tag : own.entries())
    all.emplace(impl::Tags::name(tag), Access::wrap(graph_, impl::Tags::value(tag)));
  return all;
}

Graph Access::wrap(std::shared_ptr<const Module> module, std::size_t number) {
  regraft::Graph graph;
  const auto data = std::make_shared<regraft::Graph::Data>();
  data->module = std::move(module);
  data->number = number;
  graph.data_ = data;
  return graph;
}

const Graph::Data::Index& Graph::Data::index() const {
  std::call_once(indexed, [this] {
    const impl::GraphHandle graph(module, &module->graphs[number]);
    Index all;
    all.positions.resize(graph->node_capacity());
    for (const impl::NodeId node : graph->nodes()) {
      const std::size_t here = all.positions[node.index] = all.nodes.size();
      all.nodes.push_back(Access::wrap(graph, node));
      for (std::size_t operand = 0; const impl::UseId use : graph->operands(node)) {
        const impl::NodeId source = graph->definition(graph->value(use));
        all.by_target.push_back({all.positions[source.index], here, operand++});
      }
    }
    all.by_source = all.by_target;
    std::ranges::stable_sort(all.by_source, {}, &Edge::source);
    made = std::move(all);
  });
  return made;
}

std::string Graph::name() const { return Access::unwrap(*this).header().name; }
std::string Graph::text() const { return print(*data_->module); }
std::span<const Node> Graph::nodes() const { return data_->index().nodes; }
std::span<const Edge> Graph::edges() const { return data_->index().by_target; }

std::size_t Graph::position(const Node& node) const {
  const Term term(node);
  const impl::NodeId id = Access::unwrap(term, Access::unwrap(*this)).as<impl::NodeId>();
  return data_->index().positions[id.index];
}

std::span<const Edge> Graph::edges_into(std::size_t position) const {
  return edges_at(data_->index().by_target, &Edge::target, position, nodes().size());
}

std::span<const Edge> Graph::edges_from(std::size_t position) const {
  return edges_at(data_->index().by_source, &Edge::source, position, nodes().size());
}

std::vector<Graph> Graph::file() const {
  std::vector<Graph> all;
  all.reserve(data_->module->graphs.size());
  for (std::size_t i = 0; i < data_->module->graphs.size(); ++i)
    all.push_back(Access::wrap(data_->module, i));
  return all;
}

}  // namespace regraft
