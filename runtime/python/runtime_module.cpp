// regraft._runtime: the executor and the collectives, on Python's tensors.
#include <c10/core/GradMode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "binding.hpp"
#include "runtime/collectives.hpp"
#include "runtime/program.hpp"

namespace regraft::python {
namespace {

using runtime::Program;
using runtime::Transport;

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
py::list run_phase(const Program& program, const py::list& arguments, Transport& transport) {
  Program::Values inputs;
  for (const py::handle argument : arguments) inputs.push_back(from_python(argument));
  arguments.attr("clear")();
  const Program::Values outputs = released([&] {
    runtime::InlineStreams streams;
    return (program.*Phase)(std::move(inputs), transport, streams);
  });
  py::list results;
  for (const c10::IValue& output : outputs) results.append(to_python(output));
  return results;
}

/// One collective from start to finish, for code that is not compiled.
template <auto Start, class Argument>
at::Tensor run_collective(Transport& transport, const at::Tensor& tensor, Argument argument) {
  return released([&] {
    const c10::AutoGradMode no_autograd(false);
    runtime::InlineStreams streams;
    runtime::Collectives collectives(transport, streams);
    at::Tensor result = (collectives.*Start)(tensor, argument);
    collectives.wait(result);
    return result;
  });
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
  using regraft::runtime::Collectives;
  py::module_::import("regraft._engine");
  translate_errors();

  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def(py::init([](const std::string& group) {
        return group.empty() ? regraft::runtime::local_transport()
                             : regraft::runtime::c10d_transport(group);
      }))
      .def("all_gather", run_collective<&Collectives::all_gather, std::int64_t>)
      .def("reduce_scatter", run_collective<&Collectives::reduce_scatter, bool>)
      .def("all_reduce", run_collective<&Collectives::all_reduce, bool>);

  py::class_<Program>(module, "Program")
      .def(py::init(&make_program))
      .def("forward", run_phase<&Program::forward>)
      .def("backward", run_phase<&Program::backward>)
      .def("saved", &Program::saved);
}
