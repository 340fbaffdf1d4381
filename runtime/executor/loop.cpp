#include "executor/loop.hpp"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "executor/execution.hpp"
#include "ir/text.hpp"
#include "ops/literals.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::runtime {
namespace {

/// A CPU widens a term by copying it, so that is done for so many elements at a time.
constexpr std::int64_t kWidenedAtOnce = std::int64_t{1} << 18;

struct Result {
  /// The dimension along which the parts are joined, unless they are added up.
  std::optional<std::int64_t> dim;
  std::vector<std::int64_t> order;
};

bool has_dimension(const TensorType& type, std::int64_t dim) {
  return dim >= 0 && std::cmp_less(dim, type.shape.size());
}

void check(const Graph& graph, NodeId loop, const Graph& body, const Routine& routine) {
  const auto count = [&](std::size_t argument) {
    return graph.argument(loop, argument).as<List>().size();
  };
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds) throw Error({.message = concat("the loop over @", body.header().name, fault)});
  };
  require(count(2) > 0 && count(2) == count(3), " needs tensors to divide, each with a dimension");
  require(routine.inputs.size() == count(2) + count(4), " does not give it each of its inputs");
  require(routine.outputs.size() == count(5) && graph.result_count(loop) == count(5),
          " needs one item of 'joined' and one result for each of its outputs");
  const auto* divided = routine.inputs[0].type.get<TensorType>();
  const auto axis = graph.argument(loop, 3).as<List>()[0].as<std::int64_t>();
  require(divided != nullptr && has_dimension(*divided, axis),
          " divides a dimension that it lacks");
  const Term& part_size = divided->shape[axis];
  for (std::size_t i = 0; i < count(5); ++i) {
    const auto* part = routine.outputs[i].operand.type.get<TensorType>();
    const auto* whole = graph.type(graph.result(loop, i)).get<TensorType>();
    const Term joined = graph.argument(loop, 5).as<List>()[i];
    require(part != nullptr && whole != nullptr && part->dtype == whole->dtype &&
                part->shape.size() == whole->shape.size(),
            concat(" declares another dtype or rank for result ", i, " than the body gives"));
    if (const auto* dim = joined.get<std::int64_t>()) {
      require(has_dimension(*part, *dim),
              concat(" joins result ", i, " along a dimension that it lacks"));
    } else {
      require(part_size.is<std::int64_t>() || std::ranges::count(part->shape, part_size) == 0,
              concat(" adds up result ", i, ", whose shape depends on the part: join it"));
    }
  }
  for (const NodeId node : body.nodes()) {
    const Operator& op = body.op(node);
    require(op.role != Role::call || (op.removable() && !op.traits.async),
            concat(" cannot run ", op.name, ", which does more than compute"));
  }
}

/// A term that is a product is added as it is computed, and so never held.
void add_products_in_place(const Graph& body, const std::vector<Result>& results,
                           Routine& routine) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::optional<Register> source = routine.outputs[i].operand.source;
    if (results[i].dim || !source || !body.single_use(ValueId::at(*source))) continue;
    const NodeId node = body.definition(ValueId::at(*source));
    if (body.op(node).name != "aten.mm") continue;
    routine.instructions[node.index].kernel = [i](Context& context, Stack& stack) {
      const at::Tensor& sum = context.sums.at(i);
      const at::Tensor& a = stack[0].toTensor();
      const at::Tensor& b = stack[1].toTensor();
      stack = {sum.defined() && sum.dtype() == a.dtype() ? sum.addmm_(a, b) : a.mm(b)};
    };
  }
}

at::Tensor laid_out(const at::Tensor& like, at::IntArrayRef shape, const Result& result) {
  return at::empty_permuted(shape, result.order, like.options());
}

/// Terms in 16 bits are added up in f32.
void add(at::Tensor& sum, const at::Tensor& term, const Result& result, bool is_only) {
  TORCH_CHECK(!sum.defined() || sum.sizes() == term.sizes(), "a loop adds up terms of the shapes ",
              sum.sizes(), " and ", term.sizes());
  const bool is_narrow = c10::isReducedFloatingType(term.scalar_type());
  if (!sum.defined()) {
    const bool can_keep = (is_only || !is_narrow) && term.use_count() == 1 &&
                          term.storage().unique() && term.permute(result.order).is_contiguous();
    const at::ScalarType dtype = is_narrow && !is_only ? at::kFloat : term.scalar_type();
    sum = can_keep ? term : laid_out(term.new_empty({0}, dtype), term.sizes(), result).copy_(term);
  } else if (is_narrow && term.is_cpu() && term.numel() > kWidenedAtOnce) {
    const std::int64_t dim = result.order[0];
    const std::int64_t step = 1 + (kWidenedAtOnce * term.size(dim) / term.numel());
    for (std::int64_t start = 0; start < term.size(dim); start += step)
      sum.slice(dim, start, start + step).add_(term.slice(dim, start, start + step));
  } else if (!term.is_same(sum)) {
    sum.add_(term);
  }
}

class Loop {
 public:
  Loop(Routine body, std::vector<Result> results)
      : body_(std::move(body)), results_(std::move(results)) {}

  Stack run(Context& context, const Stack& arguments) const {
    const std::int64_t size = arguments[0].toInt();
    const c10::ArrayRef<c10::IValue> divided = arguments[1].toListRef();
    const c10::ArrayRef<c10::IValue> dims = arguments[2].toListRef();
    const std::int64_t rows = divided[0].toTensor().size(dims[0].toInt());
    TORCH_CHECK(size > 0, "a loop's parts cannot have the size ", size);
    for (std::size_t i = 0; i < divided.size(); ++i) {
      TORCH_CHECK(divided[i].toTensor().size(dims[i].toInt()) == rows,
                  "the tensors that a loop divides differ in their size along the axis");
    }
    Context own{context.comm};
    own.guards = context.guards;
    own.sums.resize(results_.size());
    std::vector<at::ScalarType> dtypes(results_.size());
    RunLog first_part;
    for (std::int64_t start = 0; start == 0 || start < rows; start += size) {
      const std::int64_t length = std::min(size, rows - start);
      Stack inputs;
      for (std::size_t i = 0; i < divided.size(); ++i)
        inputs.emplace_back(
            divided[i].toTensor().narrow(dims[i].toInt(), start, length).contiguous());
      std::ranges::copy(arguments[3].toListRef(), std::back_inserter(inputs));
      const bool is_measured = start == 0 && context.scratch_bytes;
      const Stack outputs = run_body(own, std::move(inputs), is_measured ? &first_part : nullptr);
      for (std::size_t i = 0; i < results_.size(); ++i) {
        const at::Tensor& part = outputs[i].toTensor();
        dtypes[i] = part.scalar_type();
        if (results_[i].dim) {
          TORCH_CHECK(part.size(*results_[i].dim) == length, "a loop joins parts of the size ",
                      part.size(*results_[i].dim), " along an axis whose parts have ", length);
          place(own.sums[i], part, results_[i], start, rows);
        } else {
          add(own.sums[i], part, results_[i], rows <= size);
        }
      }
    }
    if (context.scratch_bytes) context.scratch_bytes = first_part.transient_peak();
    Stack made;
    for (std::size_t i = 0; i < results_.size(); ++i) made.emplace_back(own.sums[i].to(dtypes[i]));
    return made;
  }

 private:
  Stack run_body(Context& context, Stack inputs, RunLog* log) const {
    const RunOptions options{.log = log};
    const std::unique_ptr<Streams> streams = inline_streams();
    return Execution(body_, context, *streams, std::move(inputs), options).run();
  }

  static void place(at::Tensor& whole, const at::Tensor& part, const Result& result,
                    std::int64_t start, std::int64_t rows) {
    const std::int64_t dim = result.dim.value_or(0);
    if (!whole.defined()) {
      std::vector<std::int64_t> shape = part.sizes().vec();
      shape.at(dim) = rows;
      whole = laid_out(part, shape, result);
    }
    whole.narrow(dim, start, part.size(dim)).copy_(part);
  }

  Routine body_;
  std::vector<Result> results_;
};

}  // namespace

Kernel loop_kernel(const Graph& graph, NodeId loop, const Graph& body, Routine routine) {
  check(graph, loop, body, routine);
  std::vector<Result> results;
  for (const Term joined = graph.argument(loop, 5); const Term& dim : joined.as<List>()) {
    const auto* number = dim.get<std::int64_t>();
    results.push_back({number != nullptr ? std::optional(*number) : std::nullopt,
                       memory_order(graph.type(graph.result(loop, results.size())))});
  }
  add_products_in_place(body, results, routine);
  const auto shared = std::make_shared<const Loop>(std::move(routine), std::move(results));
  return [shared](Context& context, Stack& stack) { stack = shared->run(context, stack); };
}

}  // namespace regraft::impl::runtime
