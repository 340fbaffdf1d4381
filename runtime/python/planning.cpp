#include "planning.hpp"

#include <pybind11/stl.h>

#include "ir/text.hpp"
#include "rewrite/step_planner.hpp"
#include "terms.hpp"
#include "tools/plan.hpp"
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
  py::class_<Interval>(module, "Interval")
      .def_readonly("start", &Interval::start)
      .def_readonly("seconds", &Interval::seconds);
  py::class_<Plan::Moment>(module, "Moment")
      .def_readonly("stall", &Plan::Moment::stall)
      .def_readonly("work", &Plan::Moment::work)
      .def_readonly("link", &Plan::Moment::link)
      .def_readonly("live_bytes", &Plan::Moment::live_bytes);
  py::class_<Plan::Allocation>(module, "PlannedAllocation")
      .def_readonly("owner", &Plan::Allocation::owner)
      .def_readonly("first", &Plan::Allocation::first)
      .def_readonly("last", &Plan::Allocation::last)
      .def_readonly("bytes", &Plan::Allocation::bytes)
      .def_readonly("buffer", &Plan::Allocation::buffer);
  py::class_<Plan>(module, "Prediction")
      .def_readonly("moments", &Plan::moments)
      .def_readonly("allocations", &Plan::allocations);
  module.def("size_text", size_text);
  using Calls = std::vector<std::tuple<const Module*, py::object, Conditions>>;
  py::class_<StepPlanner>(module, "StepPlanner")
      .def("memory",
           [](StepPlanner& self, double effort, std::vector<Footprint> calls, std::int64_t held) {
             const StepMemory memory = self.memory(effort, std::move(calls), held);
             return std::pair(memory.peak(), memory.global_stats());
           })
      .def("objection", &StepPlanner::objection)
      .def("least_effort",
           [](const StepPlanner& self, double lowest, const Calls& given, std::int64_t held) {
             std::vector<StepCall> calls;
             for (const auto& [graph, oracle, conditions] : given)
               calls.push_back({graph, oracle_from(oracle), conditions});
             return self.least_effort(lowest, calls, held);
           });
}

}  // namespace regraft::impl::python
