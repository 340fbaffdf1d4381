// The words that meanings are made of. docs/proving.md lists them for users.
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "proof/follower.hpp"

namespace regraft::impl::proof {

/// Reads one meaning of the form ["word", …].
class Follower::Reader {
 public:
  Reader(Follower& follower, Visit& visit, const List& items)
      : follower_(follower),
        domain_(follower.domain_),
        graph_(follower.graph_),
        visit_(visit),
        items_(items) {}

  Placed read() {
    using Entry = std::pair<std::string_view, std::function<Placed(Reader&)>>;
    static const auto kWords = std::to_array<Entry>({
        {"function", &Reader::function},
        {"elementwise", &Reader::elementwise},
        {"along", &Reader::along},
        {"regardless", &Reader::regardless},
        {"sorting", &Reader::sorting},
        {"concatenation", &Reader::concatenation},
        {"plus", &Reader::plus},
        {"times", &Reader::times},
        {"over", &Reader::over},
        {"unless_all", &Reader::unless_all},
        {"zero_if_all", &Reader::zero_if_all},
        {"reshape", &Reader::reshape},
        {"permute", &Reader::permute},
        {"part", &Reader::part},
        {"stack", &Reader::stack},
        {"total", &Reader::total},
        {"shard", &Reader::shard},
        {"unshard", &Reader::unshard},
        {"dispatch", &Reader::dispatch},
        {"combine", &Reader::combine},
        {"own", &Reader::own},
        {"send", &Reader::send},
        {"receive", &Reader::receive},
        {"micro_batch", &Reader::micro_batch},
        {"loop", &Reader::loop},
        {"state", &Reader::state},
        {"defer", &Reader::defer},
        {"add_deferred", &Reader::add_deferred},
        {"wrong", &Reader::wrong},
    });
    for (const auto& [word, meaning] : kWords) {
      if (word == get<std::string>(0, "a word")) return meaning(*this);
    }
    misread(0, concat("one of ", join(kWords, ", ", &Entry::first)));
  }

 private:
  // The items.

  [[noreturn]] void misread(std::size_t index, std::string_view wanted) const {
    const Operator& op = graph_.op(visit_.node);
    throw Fault(follower_.facts_.meaning_text(op),
                concat(op.name, " means ", to_string(items_, graph_.namer()), ", whose item ",
                       index, " should be ", wanted));
  }
  const Term& item(std::size_t index, std::string_view wanted) const {
    if (index >= items_.size()) misread(index, wanted);
    return items_[index];
  }
  template <class T>
  const T& get(std::size_t index, std::string_view wanted) const {
    if (!item(index, wanted).template is<T>()) misread(index, wanted);
    return items_[index].template as<T>();
  }
  Placed operand(std::size_t index) {
    return follower_.interpret(item(index, "a meaning"), visit_);
  }
  std::vector<Placed> operands() {
    std::vector<Placed> all{operand(1)};
    for (std::size_t i = 2; i < items_.size(); ++i) all.push_back(operand(i));
    return all;
  }
  Extent size(const Term& given, std::size_t index) {
    const Term known = known_size(graph_, given);
    if (known.is<ValueId>())
      throw Obstacle(
          concat("the type of %", graph_.name(known.as<ValueId>()), " does not tell its number"));
    if (!to_size(known)) misread(index, "made of sizes");
    return follower_.extent(known);
  }
  Extent size(std::size_t index) { return size(item(index, "a size"), index); }
  std::size_t dimension(const Term& given, std::size_t rank, std::size_t index) const {
    const auto* dim = given.get<std::int64_t>();
    const auto count = static_cast<std::int64_t>(rank);
    if (dim == nullptr) misread(index, "a dimension");
    if (*dim < -count || *dim >= count)
      throw Obstacle(concat("its operand has no dimension ", *dim));
    return static_cast<std::size_t>(*dim < 0 ? *dim + count : *dim);
  }
  std::size_t dimension(std::size_t index, const Placed& of) const {
    return dimension(item(index, "a dimension"), of.shape.size(), index);
  }
  AxisSet group_with_stages(std::size_t index) const {
    const Term& name = item(index, "a group");
    const auto axes = follower_.facts_.axes_of(graph_, name, domain_.mesh);
    if (!axes) throw Obstacle(concat("the mesh has no group ", to_string(name)));
    if (*axes != 0 && follower_.next_loop_ != kOutermostLoop)
      throw Obstacle("the body of a loop may only compute");
    return *axes;
  }
  AxisSet group(std::size_t index) const {
    const AxisSet axes = group_with_stages(index);
    if ((axes & domain_.mesh.stages) != 0)
      throw Obstacle("only sums and messages can be followed between stages");
    return axes;
  }
  ValueId result() const {
    if (visit_.result >= graph_.result_count(visit_.node))
      misread(0, "a word for a call with no result");
    return graph_.result(visit_.node, visit_.result);
  }
  Shape result_shape() const { return follower_.shape_of(result()); }

  // The call itself.

  std::size_t parameter_named(const Term& name, std::size_t index) const {
    const std::vector<Parameter>& all = graph_.op(visit_.node).parameters;
    const auto found =
        std::ranges::find(all, name, [](const Parameter& p) { return Term(p.name); });
    if (found == all.end()) misread(index, "the name of an argument");
    return static_cast<std::size_t>(found - all.begin());
  }
  /// From this item on, each names an argument, or a list of them.
  Invocation invocation(std::size_t first) {
    Invocation call = follower_.invocation(visit_);
    for (std::size_t index = first; index < items_.size(); ++index) {
      std::vector<std::size_t> group;
      bool linear = true;
      for (const Term& name :
           items_[index].is<List>() ? items_[index].as<List>() : List{items_[index]}) {
        const std::size_t parameter = parameter_named(name, index);
        const std::size_t before = group.size();
        for (std::size_t i = 0; i < call.operands.size(); ++i) {
          if (call.parameters[i] == parameter) group.push_back(i);
        }
        // A number in a tensor's place does not scale with the others.
        const Term argument = graph_.argument(visit_.node, parameter);
        const std::size_t slots = argument.is<List>()   ? argument.as<List>().size()
                                  : argument.is<None>() ? 0
                                                        : 1;
        linear = linear && group.size() - before == slots;
      }
      if (linear) call.linearity.push_back(std::move(group));
    }
    return call;
  }
  Placed called(std::size_t first) {
    result();
    if (!visit_.called) visit_.called = follower_.proof_.calls.results(invocation(first));
    return (*visit_.called)[visit_.result];
  }
  Placed function() { return called(1); }
  Placed elementwise() {
    Invocation call = invocation(1);
    if (call.operands.empty()) return function();
    const TermId all = follower_.proof_.calls.function(call);
    const TermId own = domain_.terms.intern(domain_.terms.opaque("result") << all << visit_.result,
                                            domain_.terms.varies(all));
    return domain_.elementwise(own, std::move(call.operands), call.linearity);
  }
  Placed along() {
    visit_.axes = get<List>(1, "a list of axes");
    return operand(2);
  }
  Placed regardless() {
    const std::pair other(parameter_named(item(1, "an argument's name"), 1),
                          follower_.literal(item(2, "a literal")));
    visit_.adjust = [other](Invocation& call) { call.regardless = other; };
    return operand(3);
  }
  Placed concatenation() {
    std::vector<Placed> parts = invocation(2).operands;
    if (parts.size() == 1) return parts.front();
    const std::size_t dim = dimension(item(1, "a dimension"), result_shape().size(), 1);
    const auto has_dim = [dim](const Placed& part) { return dim < part.shape.size(); };
    auto whole =
        std::ranges::all_of(parts, has_dim) ? domain_.join_micro_batches(parts, dim) : std::nullopt;
    return whole ? *std::move(whole) : called(2);
  }

  // Arithmetic and views.

  Placed plus() { return domain_.plus(operands()); }
  Placed times() { return domain_.times(operands()); }
  Placed over() {
    const Placed dividend = operand(1);
    return domain_.over(dividend, operand(2));
  }
  Placed unless_all() { return {{Scale::of(domain_.gate(operand(1)))}}; }
  Placed zero_if_all() {
    // What holds for all of the mask holds for a loop's part of it, and for a micro-batch's.
    Placed mask = operand(1);
    if (mask.selection && mask.selection->kind == Selection::Kind::loop) mask.selection.reset();
    if ((mask.view.layout.axes() & only(kMicroBatches)) != 0)
      mask = domain_.stack(mask, only(kMicroBatches));
    Placed value = operand(2);
    value.gate = domain_.gate(mask);
    return value;
  }
  Placed reshape() {
    Placed value = operand(1);
    if (items_.size() == 2) return domain_.reshape(std::move(value), result_shape());
    Shape shape;
    for (const Term& given : get<List>(2, "a list of sizes")) shape.push_back(size(given, 2));
    if (const auto open = std::ranges::find(shape, Extent{-1}); open != shape.end()) {
      *open = kOne;
      const auto rest =
          product(shape) == kNone ? kNone : quotient(product(value.own_shape()), product(shape));
      if (!rest) throw Obstacle("its operand's sizes do not divide as it asks");
      *open = *rest;
    }
    if (std::ranges::any_of(shape, [](Extent x) { return x.count < 0; }))
      misread(2, "sizes, and at most one -1");
    return domain_.reshape(std::move(value), shape);
  }
  Placed permute() {
    Placed value = operand(1);
    std::vector<std::size_t> order;
    for (const Term& dim : get<List>(2, "a list of dimensions"))
      order.push_back(dimension(dim, value.shape.size(), 2));
    std::vector<std::size_t> all(value.shape.size());
    std::iota(all.begin(), all.end(), 0);
    if (!std::ranges::is_permutation(order, all)) misread(2, "an order of all dimensions");
    return domain_.permute(std::move(value), order);
  }

  // Between ranks.

  Placed rows(std::size_t index) {
    Placed value = operand(index);
    if (value.shape.empty()) throw Obstacle("its operand has no rows");
    return value;
  }
  Placed part() {
    const Placed value = operand(1);
    return domain_.part(value, dimension(2, value), size(3), group(4));
  }
  Placed stack() { return domain_.stack(operand(1), group(2)); }
  Placed shard() { return domain_.shard(rows(1), group(2)); }
  Placed unshard() { return domain_.unshard(rows(1), group(2), size(3)); }
  Placed total() {
    Placed value = operand(1);
    const AxisSet axes = group_with_stages(2);
    if ((axes & domain_.mesh.stages) != 0) {
      const Term envelope = List{static_cast<std::int64_t>(axes), element_type(result())};
      const std::size_t number = follower_.collectives_ + visit_.collectives++;
      std::vector<Placed> terms;
      for (auto& message : follower_.proof_.meetings.convene(
               follower_.stage_, number, {follower_.traced(visit_, value), envelope})) {
        if (message.envelope != envelope || message.value.placed.own_shape() != value.own_shape())
          throw Obstacle("another stage comes to a different collective");
        terms.push_back(message.value.placed);
        visit_.received.push_back(std::move(message.value));
      }
      value = domain_.plus(std::move(terms));
    }
    return domain_.total(std::move(value), axes & ~domain_.mesh.stages);
  }
  /// The rows that come along the route of item 2, within the group of item 3.
  Selection route(Extent arrived) {
    const Placed told = operand(2);
    const AxisSet axes = group(3);
    if ((domain_.depends(told) & axes) != 0)
      throw Obstacle("the ranks of its group may have different routes");
    const Key key = domain_.terms.opaque("route") << domain_.key(told) << axes;
    return {Selection::Kind::route,
            domain_.terms.intern(key, (domain_.depends(told) | axes) & ~only(kMicroBatches)), axes,
            0, arrived};
  }
  Placed dispatch() { return domain_.select(rows(1), route(size(4))); }
  Placed combine() {
    const Placed value = rows(1);
    return domain_.unselect(value, route(value.own_shape().front()), size(4));
  }
  Placed own() {
    Invocation call = invocation(2);
    Key key = Key(Form::gathered) << domain_.terms.literal("own")
                                  << follower_.proof_.calls.function(call) << visit_.result;
    AxisSet varies = group(1) | domain_.terms.varies(follower_.proof_.calls.function(call));
    for (const Placed& value : call.operands) {
      key << domain_.key(value) << value.shape;
      varies |= domain_.depends(value);
    }
    return domain_.leaf(key, varies & ~only(kMicroBatches), result_shape());
  }

  // Between stages.

  Term element_type(ValueId value) const {
    const auto* tensor = graph_.type(value).get<TensorType>();
    return tensor != nullptr ? Term(tensor->dtype) : graph_.type(value);
  }
  std::size_t peer(std::size_t index) const {
    const std::int64_t stage = get<std::int64_t>(index, "a stage");
    const AxisSet axes = group_with_stages(index + 1);
    if (axes == 0 || axes != domain_.mesh.stages || !follower_.proof_.suspects.closed())
      throw Obstacle("messages can only be followed between the stages of a pipeline");
    if (stage < 0 || stage >= domain_.mesh.size(axes))
      throw Obstacle(concat("there is no stage ", stage));
    return static_cast<std::size_t>(stage);
  }
  Placed send() {
    const ValueId value = get<ValueId>(1, "a value");
    follower_.proof_.meetings.send(follower_.stage_, peer(2),
                                   {follower_.read(value), element_type(value)});
    return {};
  }
  Placed receive() {
    const std::size_t from = peer(1);
    Meetings::Message message = follower_.proof_.meetings.receive(from, follower_.stage_);
    if (message.envelope != element_type(result()) ||
        message.value.placed.own_shape() != result_shape())
      throw Obstacle(concat("the next message from stage ", from, " has another type"));
    return visit_.received.emplace_back(std::move(message.value)).placed;
  }

  // In time.

  Placed micro_batch() {
    const Placed value = operand(1);
    return domain_.micro_batch(value, dimension(2, value), get<std::int64_t>(3, "an index"),
                               get<std::int64_t>(4, "a count"));
  }
  /// Item 1 is the call itself. Each further one has relations for its arguments and for its
  /// results.
  Placed sorting() {
    const List& itself = get<List>(1, "the call itself");
    if (itself.empty() || (itself[0] != Term("function") && itself[0] != Term("elementwise")))
      misread(1, "the call itself");
    for (std::size_t index = 2; index < items_.size() && domain_.mesh.micro_batches != 0; ++index) {
      if (auto result = by_lifting(index)) return *std::move(result);
    }
    return operand(1);
  }
  /// With its divisor.
  std::pair<Relation, Extent> relation(std::size_t index, std::size_t side, std::size_t place) {
    static constexpr auto kNames =
        std::to_array<std::string_view>({"whole", "part", "keys", "rows", "places", "sources",
                                         "ranks", "counts", "ends", "term", "none"});
    const List& sides = get<List>(index, "two lists of relations");
    if (sides.size() != 2 || !sides[side].is<List>()) misread(index, "two lists of relations");
    const List& all = sides[side].as<List>();
    if (place >= all.size()) return {side == 0 ? Relation::whole : Relation::none, kOne};
    const auto* divided = all[place].get<List>();
    const Term& name = divided != nullptr && divided->size() == 2 ? divided->front() : all[place];
    const auto* found =
        std::ranges::find(kNames, name.is<std::string>() ? name.as<std::string>() : "");
    if (found == kNames.end()) misread(index, "made of " + join(kNames));
    return {static_cast<Relation>(found - kNames.begin()),
            divided != nullptr ? size(divided->back(), index) : kOne};
  }
  std::optional<Placed> by_lifting(std::size_t index) {
    SortedRows& sorted = follower_.proof_.sorted_rows;
    const Invocation own = follower_.invocation(visit_);
    const TermId function = follower_.proof_.calls.function(own);
    std::vector<Relation> relations;
    relations.reserve(own.parameters.size());
    for (const std::size_t parameter : own.parameters)
      relations.push_back(relation(index, 0, parameter).first);
    const auto lifted = sorted.lift(function, own.operands, relations);
    if (!lifted) return std::nullopt;
    Visit whole{visit_.node, visit_.depth, visit_.result};
    whole.adjust = [&](Invocation& call) {
      call.operands = lifted->operands;
      for (std::size_t i = 0; i < call.results.size(); ++i)
        call.results[i] = sorted.lift(call.results[i], relation(index, 1, i).first);
    };
    const auto [related, divisor] = relation(index, 1, visit_.result);
    return sorted.lower(follower_.interpret(items_[1], whole), related, divisor, *lifted, function);
  }
  Placed loop() {
    result();
    if (!visit_.called) visit_.called = run_loop();
    return visit_.called->at(visit_.result);
  }
  std::vector<Placed> run_loop() {
    const Graph* graph = follower_.facts_.module().find_graph(get<GraphName>(1, "a graph").name);
    const List& divided = get<List>(3, "the divided tensors");
    const List& dims = get<List>(4, "their dimensions");
    const List& whole = get<List>(5, "the other operands");
    const List& joined = get<List>(6, "the results' dimensions");
    const Axis axis = follower_.next_loop_;
    if (axis + 1 >= kAxisLimit) throw Obstacle("its loops are nested too deep");
    std::vector<ValueId> inputs;
    for (const NodeId node : graph->nodes()) {
      if (graph->op(node).role == Role::param)
        throw Obstacle("the body of a loop may only compute");
      if (graph->op(node).role == Role::input) inputs.push_back(graph->result(node));
    }
    const auto require = [](bool fits) {
      if (!fits) throw Obstacle("the loop does not fit its body");
    };
    require(!divided.empty() && dims.size() == divided.size() &&
            inputs.size() == divided.size() + whole.size() && size(2).count > 0);

    Follower body(follower_.proof_, follower_.facts_, *graph, follower_.stage_, axis + 1);
    if (follower_.first_made_ != SIZE_MAX) body.check_types_from(0);
    std::optional<Selection> runs;
    Extent length;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Term& given = i < divided.size() ? divided[i] : whole[i - divided.size()];
      Traced input = given.is<ValueId>() ? follower_.read(given.as<ValueId>())
                                         : Traced{follower_.interpret(given, visit_)};
      const Shape shape = body.shape_of(inputs[i]);
      if (i < divided.size()) {
        const std::size_t dim = dimension(dims[i], input.placed.shape.size(), 4);
        require(dim < shape.size());
        if (!runs) {
          length = input.placed.own_shape()[dim];
          require(shape[dim].symbols != 1 ||
                  (shape[dim] == size(2) && quotient(length, shape[dim])) ||
                  (shape[dim] == length && !smaller(size(2), length)));
          const Key key = domain_.terms.opaque("loop") << axis << size(2) << length;
          const AxisSet varies = only(axis) | domain_.symbols.varies(length * size(2));
          runs = {Selection::Kind::loop, domain_.terms.intern(key, varies), only(axis), dim,
                  shape[dim]};
        }
        require(input.placed.own_shape()[dim] == length);
        runs->dim = dim;
        input.placed = domain_.select(std::move(input.placed), *runs);
      }
      require(input.placed.own_shape() == shape);
      body.give(inputs[i], std::move(input));
    }
    const auto waiting = body.advance();
    if (waiting || !body.states_.empty() || !body.writes_.empty() || !body.deferred_.empty())
      throw Obstacle("the body of a loop may only compute");
    require(body.outputs_.size() == joined.size() &&
            joined.size() == graph_.result_count(visit_.node));

    std::vector<Placed> all;
    for (std::size_t i = 0; i < joined.size(); ++i) {
      const Placed& value = visit_.received.emplace_back(body.outputs_[i].value).placed;
      if (joined[i].is<None>()) {
        all.push_back(domain_.total_of_loop(value, *runs));
        continue;
      }
      runs->dim = dimension(joined[i], value.shape.size(), 6);
      all.push_back(domain_.unselect(value, *runs, length));
    }
    return all;
  }

  // What lasts beyond a node.

  Placed state() {
    const StateName name = follower_.state_name(get<std::string>(1, "a class of state"),
                                                get<Word>(2, "a device").name);
    const Placed before = visit_.received.emplace_back(follower_.state(name)).placed;
    if (items_.size() > 3) {
      Placed after = operand(3);
      // A state is a scalar, which fills the tensor that it is kept in.
      if (after.view.term != kOnes || !after.whole())
        after = domain_.leaf(domain_.key(after), domain_.depends(after) & kMeshAxes, {});
      follower_.states_[name] = follower_.traced(visit_, {{after.view.scale}});
    }
    return before;
  }
  Placed deferring(bool taken) {
    const Placed gradient = operand(1);
    const std::string& name = get<std::string>(2, "a parameter's name");
    const Placed mark{{Scale::of(domain_.terms.literal(List{"deferred", name}))}};
    follower_.deferred_.push_back(
        {name, {visit_.node, follower_.traced(visit_, gradient)}, taken, mark.view.scale});
    return taken ? domain_.times({gradient, mark}) : mark;
  }
  Placed add_deferred() { return deferring(true); }
  Placed defer() { return deferring(false); }
  Placed wrong() { throw Obstacle(get<std::string>(1, "a message")); }

  Follower& follower_;
  Domain& domain_;
  const Graph& graph_;
  Visit& visit_;
  const List& items_;
};

Placed Follower::interpret(const Term& meaning, Visit& visit) {
  if (const auto* value = meaning.get<ValueId>()) return read(*value).placed;
  if (const auto* number = meaning.get<double>()) return domain_.number(*number);
  if (const auto* flag = meaning.get<bool>()) return domain_.number(*flag ? kOne : kNone);
  if (meaning.is<std::int64_t>() || meaning.is<Size>()) return domain_.number(extent(meaning));
  if (const auto* items = meaning.get<List>()) return Reader(*this, visit, *items).read();
  const Operator& op = graph_.op(visit.node);
  throw Fault(facts_.meaning_text(op),
              concat(op.name, " cannot mean ", to_string(meaning, graph_.namer())),
              "a meaning is a value, a number, or a list that starts with a word");
}

}  // namespace regraft::impl::proof
