// regraft._runtime: the executor and the collectives, on Python's tensors.
#include <c10/core/GradMode.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "binding.hpp"
#include "comm/collectives.hpp"
#include "comm/offload.hpp"
#include "executor/absent_tangents.hpp"
#include "executor/fingerprint.hpp"
#include "executor/precomputation.hpp"
#include "executor/program.hpp"
#include "executor/step_node.hpp"
#include "gradient_watch.hpp"
#include "kernels/operators.hpp"
#include "ops/kernel.hpp"
#include "ops/packed_convolution.hpp"

#ifdef REGRAFT_NCCL
#include "nccl/transport.hpp"
#endif

namespace regraft::impl::python {
namespace {

using runtime::Collectives;
using runtime::CommContext;
using runtime::Fingerprint;
using runtime::HeldResults;
using runtime::NodeTimer;
using runtime::PrecomputedPart;
using runtime::Program;
using runtime::Recipe;
using runtime::RegionOutline;
using runtime::Relocation;
using runtime::RunLog;

c10::IValue from_python(const py::handle& value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<std::int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  return value.cast<at::Tensor>();
}

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isNone()) return py::none();
  throw Error({.message = "a graph can return only tensors, numbers and none"});
}

runtime::Stack take_values(const py::list& values) {
  runtime::Stack taken;
  for (const py::handle value : values) taken.push_back(from_python(value));
  values.attr("clear")();
  return taken;
}

py::list to_list(const runtime::Stack& values) {
  py::list list;
  for (const c10::IValue& value : values) list.append(to_python(value));
  return list;
}

/// Runs `body` without the interpreter lock, and gives PyTorch's errors their usual Python types.
auto released(const auto& body) {
  try {
    const py::gil_scoped_release unlocked;
    return body();
  } catch (const Error&) {
    throw;
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
}

/// The function takes a list of the region's inputs, and must outlive the kernel.
runtime::Kernel region_kernel(py::handle function) {
  if (function.is_none()) return {};
  return [function](runtime::Context& /*context*/, runtime::Stack& stack) {
    const auto keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard as_in_python(
        keys.included_, keys.excluded_ - c10::autograd_dispatch_keyset);
    const py::gil_scoped_acquire locked;
    const py::list inputs = to_list(std::exchange(stack, {}));
    const py::object results = function(inputs);
    for (const py::handle result : results) stack.push_back(from_python(result));
  };
}

/// Empties `arguments`, so that a value that only it held is freed at its last use.
template <auto Phase>
py::list run_phase(const Program& program, const py::list& arguments, CommContext& comm,
                   NodeTimer* timer, std::set<std::string> cleared, const py::tuple& regions,
                   RunLog* log) {
  Program::Values inputs = take_values(arguments);
  runtime::RunOptions options{.timer = timer, .cleared = std::move(cleared), .log = log};
  for (const py::handle function : regions) options.regions.push_back(region_kernel(function));
  return to_list(released([&] { return (program.*Phase)(std::move(inputs), comm, options); }));
}

using Gradients = std::vector<std::optional<at::Tensor>>;

void record_step(const std::vector<at::Tensor>& inputs,
                 const std::vector<std::pair<at::Tensor, std::vector<std::int64_t>>>& outputs,
                 const py::list& saved,
                 std::function<Gradients(py::list, std::set<std::size_t>)> function) {
  std::vector<runtime::Differentiable> differentiable;
  differentiable.reserve(outputs.size());
  for (const auto& [output, order] : outputs) differentiable.push_back({output, order});
  const auto backward = [function = std::move(function)](runtime::Stack values,
                                                         const std::set<std::size_t>& absent) {
    const py::gil_scoped_acquire locked;
    const py::list arguments = to_list(std::exchange(values, {}));
    std::vector<at::Tensor> gradients;
    for (const auto& gradient : function(arguments, absent))
      gradients.push_back(gradient.value_or(at::Tensor()));
    return gradients;
  };
  const runtime::Stack values = take_values(saved);
  released([&] { runtime::record_step(inputs, differentiable, values, backward); });
}

/// One collective from start to finish, for code that is not compiled.
at::Tensor run_collective(const auto& prepare) {
  return released([&] {
    const c10::AutoGradMode no_autograd(false);
    Collectives collectives;
    const runtime::Transfer transfer = prepare(collectives);
    transfer.start()();
    return transfer.results[0];
  });
}

at::Tensor all_gather(CommContext& self, const at::Tensor& shard, std::int64_t rows,
                      const std::string& group) {
  return run_collective(
      [&](Collectives& c) { return c.all_gather(self.group(group), shard, rows); });
}

at::Tensor reduce_scatter(CommContext& self, const at::Tensor& whole, bool mean,
                          const std::string& group) {
  return run_collective(
      [&](Collectives& c) { return c.reduce_scatter(self.group(group), whole, mean); });
}

at::Tensor all_reduce(CommContext& self, const at::Tensor& x, bool mean, const std::string& group) {
  return run_collective([&](Collectives& c) { return c.all_reduce(self.group(group), x, mean); });
}

/// From the names of process groups. An empty name, or no group at all, is this process alone.
CommContext make_comm(std::map<std::string, std::string> names,
                      std::optional<std::uint64_t> thread_seed) {
  names.try_emplace("all");
  CommContext made{.thread_seed = thread_seed};
  for (const auto& [role, name] : names)
    made.groups[role] = name.empty() ? runtime::local_transport() : runtime::c10d_transport(name);
  return made;
}

/// From now on autograd counts the writes to `tensor` with those to `owner`.
void share_version(const at::Tensor& tensor, const at::Tensor& owner) {
  if (tensor.is_inference() || owner.is_inference()) return;
  tensor.unsafeGetTensorImpl()->set_version_counter(owner.unsafeGetTensorImpl()->version_counter());
}

const Graph& graph_of(const Module& module, const std::string& name) {
  const Graph* graph = module.find_graph(name);
  if (graph == nullptr) throw Error({.message = "there is no graph '" + name + "'"});
  return *graph;
}

Program make_program(const Module& module, const std::string& name, bool check_results,
                     const std::optional<std::string>& device,
                     const std::vector<bool>& compilable) {
  return released([&] {
    runtime::ProgramOptions options{.check_results = check_results, .compilable = compilable};
    if (device) options.device.emplace(*device);
    return Program(module, graph_of(module, name), options);
  });
}

Fingerprint make_fingerprint(const Module& module, const std::string& name, bool backward,
                             const std::string& label) {
  return runtime::fingerprint(graph_of(module, name), backward, label);
}

py::frozenset values_to_clear(const Module& module, const std::string& name,
                              const std::set<std::size_t>& absent) {
  return py::cast(runtime::values_to_clear(graph_of(module, name), absent));
}

std::string stream_text(const Module& module, const std::string& name) {
  const Graph& graph = graph_of(module, name);
  const auto text = [&](bool backward) {
    return to_string(graph, runtime::lower_to_streams(graph, backward));
  };
  return text(false) + (graph.boundary() ? text(true) : "");
}

/// A graph without its precomputed calls.
struct Precomputation {
  Module rest;
  std::vector<PrecomputedPart> parts;
};

std::unique_ptr<Precomputation> precomputation_of(const Module& module, const std::string& name) {
  const Graph& graph = graph_of(module, name);
  if (!runtime::has_precomputed(graph)) return nullptr;
  return released([&] {
    auto made = std::make_unique<Precomputation>(module.copy());
    Graph& own = *std::ranges::find(made->rest.graphs, name,
                                    [](const Graph& each) { return each.header().name; });
    made->parts = runtime::extract_precomputed(module, own);
    return made;
  });
}

py::list fetch_all(const Precomputation& self, const py::list& inputs, HeldResults& held) {
  std::vector<runtime::Request> requests;
  for (const PrecomputedPart& part : self.parts) {
    runtime::Request& request = requests.emplace_back(part.recipe.get());
    for (const std::size_t position : part.weights)
      request.weights.push_back(inputs[position].cast<at::Tensor>());
  }
  return to_list(released([&] { return held.fetch(requests); }));
}

#ifdef REGRAFT_NCCL
/// Each group is its id, its size and this process's rank.
CommContext nccl_comm(const std::map<std::string, std::tuple<std::string, int, int>>& given,
                      const std::string& device, std::int64_t milliseconds) {
  std::map<std::string, runtime::NcclGroup> groups;
  for (const auto& [role, group] : given)
    groups[role] = std::make_from_tuple<runtime::NcclGroup>(group);
  return released([&] {
    return CommContext{runtime::nccl_transports(groups, c10::Device(device),
                                                std::chrono::milliseconds(milliseconds))};
  });
}
#endif

}  // namespace
}  // namespace regraft::impl::python

PYBIND11_MODULE(_runtime, module) {
  using namespace regraft::impl::python;
  py::module_::import("regraft._engine");
  translate_errors();
  regraft::impl::kernels::register_operators();
  regraft::impl::runtime::register_packed_convolution();
  module.def("spanned_axes", regraft::impl::runtime::spanned_axes);
  module.def("record_step", record_step);
  module.def("share_version", share_version);
  module.def("watch_gradient", watch_gradient);
  module.def("stream_text", stream_text);
  module.def("values_to_clear", values_to_clear);
  py::class_<Fingerprint>(module, "Fingerprint")
      .def(py::init(&make_fingerprint))
      .def_readonly("phrases", &Fingerprint::phrases)
      .def_readonly("collectives", &Fingerprint::collectives)
      .def_readonly("on_activations", &Fingerprint::on_activations)
      .def_readonly("has_fixed_sizes", &Fingerprint::has_fixed_sizes);
#ifdef REGRAFT_NCCL
  module.def("nccl_unique_id", [] { return py::bytes(regraft::impl::runtime::nccl_unique_id()); });
  module.def("nccl_comm", nccl_comm);
#endif

  const auto group = py::arg("group") = "all";
  py::class_<CommContext>(module, "CommContext")
      .def(py::init(&make_comm), py::arg("groups"), py::arg("thread_seed") = py::none())
      .def("sibling",
           [](const CommContext& self) {
             return CommContext{self.groups, {}, {}, self.thread_seed, self.axes};
           })
      .def("all_gather", all_gather, py::arg("shard"), py::arg("rows"), group)
      .def("reduce_scatter", reduce_scatter, py::arg("whole"), py::arg("mean"), group)
      .def("all_reduce", all_reduce, py::arg("x"), py::arg("mean"), group)
      .def_readwrite("axes", &CommContext::axes)
      .def("forget_gathered", [](CommContext& self) { self.gathered.clear(); })
      .def("exchange_deferred", [](CommContext& self, std::map<std::string, at::Tensor> given) {
        return std::exchange(self.deferred, std::move(given));
      });
  module.def("is_offloaded", regraft::impl::runtime::is_offloaded);
  py::class_<Relocation>(module, "Relocation")
      .def(py::init(
          [](const std::vector<at::Tensor>& tensors, const std::optional<std::string>& folder) {
            return released([&] { return std::make_unique<Relocation>(tensors, folder); });
          }))
      .def("finish", [](Relocation& self) { released([&] { self.finish(); }); });
  py::class_<NodeTimer>(module, "NodeTimer")
      .def(py::init([](const std::string& device) { return NodeTimer(c10::Device(device)); }))
      .def("seconds", &NodeTimer::seconds);
  py::class_<RunLog::Allocation>(module, "Allocation")
      .def_readonly("value", &RunLog::Allocation::value)
      .def_readonly("bytes", &RunLog::Allocation::bytes)
      .def_readonly("first", &RunLog::Allocation::first)
      .def_readonly("last", &RunLog::Allocation::last);
  py::class_<RunLog::Seconds>(module, "Seconds")
      .def_readonly("work", &RunLog::Seconds::work)
      .def_readonly("wait", &RunLog::Seconds::wait);
  py::class_<RunLog>(module, "RunLog")
      .def(py::init())
      .def("allocations", &RunLog::allocations, py::return_value_policy::copy)
      .def("seconds", &RunLog::seconds, py::return_value_policy::copy);
  py::class_<RegionOutline>(module, "RegionOutline")
      .def_readonly("places", &RegionOutline::places)
      .def_readonly("inputs", &RegionOutline::inputs)
      .def_readonly("outputs", &RegionOutline::outputs);
  py::class_<Recipe, std::shared_ptr<Recipe>>(module, "Recipe")
      .def(py::init([](const regraft::impl::Module& given) {
        return released([&] { return std::make_shared<Recipe>(given); });
      }))
      .def("text", &Recipe::text);
  py::class_<HeldResults>(module, "HeldResults")
      .def(py::init())
      .def("fetch",
           [](HeldResults& self, const Recipe& recipe, const std::vector<at::Tensor>& weights) {
             return to_list(released([&] { return self.fetch({{&recipe, weights}}); }));
           })
      .def("forget", [](HeldResults& self,
                        const py::int_& storage) { self.prune(PyLong_AsVoidPtr(storage.ptr())); })
      .def("clear", &HeldResults::clear)
      .def("bytes", &HeldResults::bytes)
      .def("computations", &HeldResults::computations);
  py::class_<PrecomputedPart>(module, "PrecomputedPart")
      .def_readonly("recipe", &PrecomputedPart::recipe)
      .def_readonly("weights", &PrecomputedPart::weights)
      .def_readonly("results", &PrecomputedPart::results);
  py::class_<Precomputation>(module, "Precomputation")
      .def_static("of", precomputation_of)
      .def_readonly("rest", &Precomputation::rest)
      .def_readonly("parts", &Precomputation::parts)
      .def("fetch", fetch_all);
  const auto timer = py::arg("timer") = nullptr;
  const auto cleared = py::arg("cleared") = std::set<std::string>();
  const auto regions = py::arg("regions") = py::tuple();
  const auto log = py::arg("log") = nullptr;
  py::class_<Program>(module, "Program")
      .def(py::init(&make_program), py::arg("module"), py::arg("graph"), py::arg("check_results"),
           py::arg("device") = py::none(), py::arg("compilable") = std::vector<bool>())
      .def("forward", run_phase<&Program::forward>, py::arg("inputs"), py::arg("comm"), timer,
           cleared, regions, log)
      .def("backward", run_phase<&Program::backward>, py::arg("inputs"), py::arg("comm"), timer,
           cleared, regions, log)
      .def("regions", &Program::regions)
      .def("sizes", [](const Program& self) { return self.routine(false).sizes; })
      .def("stand_in", [](const Program& self, bool backward,
                          CommContext& comm) { released([&] { self.stand_in(backward, comm); }); })
      .def("saved", &Program::saved);
}
