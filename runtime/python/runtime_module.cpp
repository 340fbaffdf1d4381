// regraft._runtime: the executor and the collectives, on Python's tensors.
#include <c10/core/GradMode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "binding.hpp"
#include "runtime/collectives.hpp"
#include "runtime/kernel.hpp"
#include "runtime/program.hpp"

namespace regraft::python {
namespace {

using runtime::Collectives;
using runtime::Endpoint;
using runtime::NodeTimer;
using runtime::Program;

c10::IValue from_python(const py::handle& value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<std::int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (THPDtype_Check(value.ptr())) return value.cast<at::ScalarType>();
  if (!py::isinstance<py::list>(value)) return value.cast<at::Tensor>();
  c10::impl::GenericList items(c10::AnyType::get());
  for (const py::handle item : value) items.push_back(from_python(item));
  return items;
}

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isNone()) return py::none();
  throw Error({.message = "a graph can return only tensors, numbers and none"});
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

/// Empties `arguments`, so that a value that only it held is freed at its last use.
template <auto Phase>
py::list run_phase(const Program& program, const py::list& arguments, Endpoint& endpoint,
                   NodeTimer* timer) {
  Program::Values inputs;
  for (const py::handle argument : arguments) inputs.push_back(from_python(argument));
  arguments.attr("clear")();
  const Program::Values outputs = released([&] {
    runtime::InlineStreams streams;
    return (program.*Phase)(std::move(inputs), endpoint, streams, timer);
  });
  py::list results;
  for (const c10::IValue& output : outputs) results.append(to_python(output));
  return results;
}

/// One collective from start to finish, for code that is not compiled.
at::Tensor run_collective(const auto& start) {
  return released([&] {
    const c10::AutoGradMode no_autograd(false);
    runtime::InlineStreams streams;
    Collectives collectives(streams);
    const runtime::Tensors results = start(collectives);
    collectives.wait_for_all();
    return results[0];
  });
}

at::Tensor all_gather(Endpoint& self, const at::Tensor& shard, std::int64_t rows,
                      const std::string& group) {
  return run_collective(
      [&](Collectives& c) { return c.all_gather(*self.groups.at(group), shard, rows); });
}

at::Tensor reduce_scatter(Endpoint& self, const at::Tensor& whole, bool mean,
                          const std::string& group) {
  return run_collective(
      [&](Collectives& c) { return c.reduce_scatter(*self.groups.at(group), whole, mean); });
}

at::Tensor all_reduce(Endpoint& self, const at::Tensor& x, bool mean, const std::string& group) {
  return run_collective(
      [&](Collectives& c) { return c.all_reduce(*self.groups.at(group), x, mean); });
}

/// Runs the comm dialect's operators one at a time, for a graph that another compiler executes.
class Session {
 public:
  explicit Session(Endpoint& endpoint) : context_{endpoint, Collectives(streams_)} {}

  py::list call(const std::string& op, const py::list& arguments) {
    const runtime::Kernel kernel = runtime::comm_kernel(op);
    if (!kernel) throw Error({.message = "the runtime has no kernel for " + op});
    runtime::Stack stack;
    for (const py::handle argument : arguments) stack.push_back(from_python(argument));
    released([&] {
      kernel(context_, stack);
      context_.collectives.spares().drop();
    });
    py::list results;
    for (const c10::IValue& result : stack) results.append(to_python(result));
    return results;
  }

  void finish() {
    released([&] { context_.collectives.wait_for_all(); });
  }

 private:
  runtime::InlineStreams streams_;
  runtime::Context context_;
};

/// From the names of process groups. An empty name, or no group at all, is this process alone.
Endpoint make_endpoint(std::map<std::string, std::string> names) {
  names.try_emplace("all");
  Endpoint made;
  for (const auto& [role, name] : names)
    made.groups[role] = name.empty() ? runtime::local_transport() : runtime::c10d_transport(name);
  return made;
}

Program make_program(const Module& module, const std::string& name, bool check_results) {
  const Graph* graph = module.find_graph(name);
  if (graph == nullptr) throw Error({.message = "there is no graph '" + name + "'"});
  return released([&] { return Program(module, *graph, {check_results}); });
}

}  // namespace
}  // namespace regraft::python

PYBIND11_MODULE(_runtime, module) {
  using namespace regraft::python;
  py::module_::import("regraft._engine");
  translate_errors();

  const auto group = py::arg("group") = "all";
  py::class_<Endpoint>(module, "Endpoint")
      .def(py::init(&make_endpoint))
      .def("all_gather", all_gather, py::arg("shard"), py::arg("rows"), group)
      .def("reduce_scatter", reduce_scatter, py::arg("whole"), py::arg("mean"), group)
      .def("all_reduce", all_reduce, py::arg("x"), py::arg("mean"), group)
      .def("forget_gathered", [](Endpoint& self) { self.gathered.clear(); })
      .def("exchange_deferred", [](Endpoint& self, std::map<std::string, at::Tensor> given) {
        return std::exchange(self.deferred, std::move(given));
      });
  py::class_<Session>(module, "Session")
      .def(py::init<Endpoint&>(), py::keep_alive<1, 2>())
      .def("call", &Session::call)
      .def("finish", &Session::finish);
  py::class_<NodeTimer>(module, "NodeTimer")
      .def(py::init([](const std::string& device) { return NodeTimer(c10::Device(device)); }))
      .def("seconds", &NodeTimer::seconds);
  const auto timer = py::arg("timer") = nullptr;
  py::class_<Program>(module, "Program")
      .def(py::init(&make_program))
      .def("forward", run_phase<&Program::forward>, py::arg("inputs"), py::arg("endpoint"), timer)
      .def("backward", run_phase<&Program::backward>, py::arg("inputs"), py::arg("endpoint"), timer)
      .def("saved", &Program::saved);
}
