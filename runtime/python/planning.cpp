#include "planning.hpp"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "ir/text.hpp"
#include "planning/memory_model.hpp"
#include "rewrite/rewrite.hpp"
#include "tools/profile.hpp"

namespace regraft::impl::python {

namespace py = pybind11;

void bind_planning(py::module_& module) {
  py::class_<Profile>(module, "Profile")
      .def(py::init())
      .def(py::init([](std::string name, std::string bytes) {
        Sources sources;
        return read_profile(sources, sources.add(std::move(name), std::move(bytes)));
      }))
      .def_readonly("hardware", &Profile::hardware);
  py::class_<GlobalMemoryStats>(module, "GlobalMemoryStats")
      .def(py::init<std::int64_t, std::int64_t, double>())
      .def_readonly("reserved", &GlobalMemoryStats::reserved)
      .def_readonly("weights", &GlobalMemoryStats::weights)
      .def_readonly("pace", &GlobalMemoryStats::pace);
  py::class_<Conditions>(module, "Conditions")
      .def(py::init([](const Profile& profile, std::optional<GlobalMemoryStats> global_stats,
                       std::map<std::string, std::int64_t> sizes,
                       std::optional<std::int64_t> other_sizes, double effort) {
        return Conditions{std::move(sizes), other_sizes, profile, false, global_stats, effort};
      }));
  const py::class_<Footprint> opaque(module, "Footprint");
  module.def("step_memory", [](std::vector<Footprint> calls, std::int64_t resident) {
    const StepMemory memory(std::move(calls), resident);
    return std::pair(memory.peak(), memory.global_stats());
  });
  module.def("least_effort", least_effort);
  module.def("size_text", size_text);
}

}  // namespace regraft::impl::python
