// `plan --search`
#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "cli/commands.hpp"
#include "cli/search.hpp"
#include "cli/system.hpp"
#include "ir/text.hpp"

namespace regraft::impl::cli {
namespace {

std::string to_table(const Findings& found) {
  std::ostringstream out;
  out << "Predicted, not measured"
      << (found.extrapolated ? ", and extrapolated from the model at two smaller depths" : "")
      << ".\n\nBatches/s  Batches     Step  Peak memory  Sets and options\n"
      << std::fixed;
  for (const Candidate& each : found.best) {
    out << std::setprecision(2) << std::setw(9) << each.pace() << std::setw(9) << each.batches
        << std::setprecision(3) << std::setw(7) << each.step_seconds << " s" << std::setw(13)
        << size_text(std::llround(each.peak_bytes)) << "  -r " << join(each.rules.sets, " -r ")
        << " -D " << join(each.rules.definitions, " -D ") << '\n';
  }
  out << '\n' << counted(found.planned, "candidate") << " planned";
  for (const auto& [count, fate] : {std::pair(found.too_large, " of them too large"),
                                    std::pair(found.refused, " refused by the rules"),
                                    std::pair(found.ruled_out, " ruled out by a bound"),
                                    std::pair(found.untried, " left untried for time")}) {
    if (count > 0) out << ", " << count << fate;
  }
  return out.str() + ".\n";
}

std::string to_json(const Findings& found) {
  using Json = nlohmann::ordered_json;
  Json best = Json::array();
  for (const Candidate& each : found.best) {
    Json options = Json::object();
    for (const std::string& definition : each.rules.definitions) {
      const std::size_t sign = definition.find('=');
      options[definition.substr(0, sign)] = definition.substr(sign + 1);
    }
    best.push_back({{"sets", each.rules.sets},
                    {"options", options},
                    {"batches_per_second", each.pace()},
                    {"batches", each.batches},
                    {"step_seconds", each.step_seconds},
                    {"peak_bytes", std::llround(each.peak_bytes)}});
  }
  const Json all{{"predicted", true},
                 {"extrapolated", found.extrapolated},
                 {"best", best},
                 {"planned", found.planned},
                 {"too_large", found.too_large},
                 {"refused", found.refused},
                 {"ruled_out", found.ruled_out},
                 {"untried", found.untried}};
  return all.dump(2) + "\n";
}

}  // namespace

void search_command(const PlanArguments& arguments) {
  Progress progress;
  const Findings found = search(arguments, progress);
  progress.clear();
  std::vector<Output> outputs;
  if (!arguments.json.empty()) outputs.emplace_back(arguments.json, to_json(found));
  if (arguments.json != "-") outputs.emplace_back("-", to_table(found));
  for (Output& output : outputs) output.publish();
}

}  // namespace regraft::impl::cli
