#include "tools/plan_formats.hpp"

#include <cstdint>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "ir/text.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl {
namespace {

using Json = nlohmann::ordered_json;

std::string dumped(const Json& data, int indent) {
  return data.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string milliseconds(double seconds) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(seconds < 0.01 ? 3 : 1) << 1e3 * seconds << " ms";
  return out.str();
}

std::string where(Place place) {
  return concat(describe(*place.graph, place.node), " in ",
                place.graph->in_backward(place.node) ? "backward" : "forward", " of ",
                place.graph->header().name);
}

std::string basis(const Plan& plan) {
  if (plan.measured == 0 && plan.outside_seconds == 0) return "the dialects' cost formulas";
  return concat("a profile for ", plan.measured, " of ", counted(plan.calls, "call"));
}

}  // namespace

std::string to_table(const Plan& plan) {
  const Plan::Moment& peak = plan.moments[plan.peak];
  std::ostringstream out;
  const auto row = [&out](std::string_view name, const std::string& figure,
                          const std::string& note = "") {
    out << std::left << std::setw(34) << name << std::right << std::setw(12) << figure
        << (note.empty() ? "" : "  ") << note << '\n';
  };
  out << "Predicted for one rank, not measured. Times come from " << basis(plan) << ".\n\n";
  row("Peak memory", size_text(peak.live_bytes), "at " + printable(where(peak.place)));
  row("  parameters and optimizer state", size_text(plan.resident_bytes));
  row("  communication buffers", size_text(peak.buffer_bytes));
  row("  activations and gradients",
      size_text(peak.live_bytes - plan.resident_bytes - peak.buffer_bytes));
  row("Step time", milliseconds(plan.step_seconds()));
  row("  compute", milliseconds(plan.compute_seconds));
  row("  exposed communication", milliseconds(plan.exposed_seconds),
      concat(plan.exposed_seconds > plan.link_seconds * 1.001
                 ? "with waits for other stages, beside "
                 : "of ",
             milliseconds(plan.link_seconds), " on the link"));
  const bool outside = plan.outside_seconds > 0;
  row("  optimizer and Python", outside ? milliseconds(plan.outside_seconds) : "left out",
      outside ? "" : "a profile measures it");
  for (const auto& [name, count] : plan.collectives) row(name, concat(count));
  return out.str();
}

std::string to_json(const Plan& plan) {
  const Plan::Moment& peak = plan.moments[plan.peak];
  return dumped({{"predicted", true},
                 {"peak_bytes", peak.live_bytes},
                 {"peak_at", where(peak.place)},
                 {"resident_bytes", plan.resident_bytes},
                 {"buffer_bytes", peak.buffer_bytes},
                 {"step_seconds", plan.step_seconds()},
                 {"compute_seconds", plan.compute_seconds},
                 {"exposed_seconds", plan.exposed_seconds},
                 {"outside_seconds", plan.outside_seconds},
                 {"link_seconds", plan.link_seconds},
                 {"collectives", plan.collectives},
                 {"calls", plan.calls},
                 {"measured_calls", plan.measured}},
                2);
}

std::string to_trace(const Plan& plan) {
  enum Track : std::uint8_t { kDevice = 1, kLink };
  Json events = Json::array();
  const auto label = [&events](const char* what, Track track, const char* name) {
    events.push_back(
        {{"ph", "M"}, {"pid", 1}, {"tid", track}, {"name", what}, {"args", {{"name", name}}}});
  };
  label("process_name", kDevice, "regraft plan (predicted)");
  label("thread_name", kDevice, "device");
  label("thread_name", kLink, "link");
  std::int64_t level = -1;
  for (const Plan::Moment& moment : plan.moments) {
    const Graph& graph = *moment.place.graph;
    const auto slice = [&](Track track, const std::string& name, Interval time) {
      if (time.seconds <= 0) return;
      events.push_back({{"ph", "X"},
                        {"pid", 1},
                        {"tid", track},
                        {"name", name},
                        {"ts", 1e6 * time.start},
                        {"dur", 1e6 * time.seconds},
                        {"args", {{"node", trimmed(print(graph, moment.place.node))}}}});
    };
    slice(kDevice, "exposed communication", moment.stall);
    slice(kDevice, graph.op(moment.place.node).name, moment.work);
    slice(kLink, graph.op(moment.place.node).name, moment.link);
    if (std::exchange(level, moment.live_bytes) == moment.live_bytes) continue;
    events.push_back({{"ph", "C"},
                      {"pid", 1},
                      {"name", "predicted memory"},
                      {"ts", 1e6 * moment.work.start},
                      {"args", {{"bytes", level}}}});
  }
  return dumped({{"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}, -1);
}

}  // namespace regraft::impl
