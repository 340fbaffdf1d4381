#include <algorithm>
#include <fstream>
#include <sstream>

#include "ops/literals.hpp"
#include "running.hpp"
#include "streams/stream_checker.hpp"

namespace regraft::impl::testing {
namespace {

using Does = StreamStep::Kind;

/// One layer of Llama, for two ranks.
Module llama(const std::string& sets) {
  std::ostringstream text;
  text << std::ifstream(standard_folder() / "samples/models/llama.graph").rdbuf();
  return read(rewritten(sets, text.str(), {{"world", "2"}, {"min_shard_bytes", "256"}}).text);
}

void remove_event(StreamProgram& program, std::size_t event) {
  std::erase_if(program.steps, [event](const StreamStep& step) {
    return (step.kind == Does::wait || step.kind == Does::block) && step.event == event;
  });
}

/// The outputs and the gradients, on the same inputs each time.
Program::Values run_step(const Module& module, const ProgramOptions& options,
                         std::optional<std::uint64_t> seed) {
  const Graph& graph = module.graphs.back();
  const Program program(module, graph, options);
  const auto add_inputs = [&graph](Program::Values& values, bool backward) {
    for (const NodeId node : graph.nodes()) {
      const Role role = graph.op(node).role;
      if ((role != Role::param && role != Role::input) || graph.in_backward(node) != backward)
        continue;
      const at::Tensor zeros = make_zeros(graph.type(graph.result(node)));
      const at::Tensor ramp = counting(zeros.numel()).add(node.index).view_as(zeros);
      values.emplace_back(zeros.copy_(zeros.is_floating_point() ? ramp.sin() : ramp.remainder(5)));
    }
  };
  Log log;
  CommContext comm{.groups = {{"all", std::make_shared<MirrorTransport>(log)}},
                   .thread_seed = seed};
  Program::Values inputs;
  add_inputs(inputs, false);
  Program::Values results = program.forward(std::move(inputs), comm);
  Program::Values saved(results.end() - std::ssize(program.saved()), results.end());
  results.resize(results.size() - saved.size());
  add_inputs(saved, true);
  for (c10::IValue& gradient : program.backward(std::move(saved), comm))
    results.push_back(std::move(gradient));
  return results;
}

bool same(const Program::Values& a, const Program::Values& b) {
  return std::ranges::equal(a, b,
                            [](auto& x, auto& y) { return x.toTensor().equal(y.toTensor()); });
}

/// Whether delayed streams give another result or an error, under one of a few seeds.
bool shows(const Module& module, const Program::Values& expected,
           const std::function<void(StreamProgram&)>& tamper) try {
  for (std::uint64_t seed = 1; seed <= 200; ++seed) {
    if (!same(run_step(module, {.tamper = tamper}, seed), expected)) return true;
  }
  return false;
} catch (const c10::Error&) {
  return true;
}

std::string hazard_after(std::string_view body, const auto& tamper) {
  const Module module = read(graph_file(body));
  StreamProgram program = lower_to_streams(module.graphs[0], false);
  CHECK(find_hazard(module.graphs[0], program) == std::nullopt);
  tamper(program);
  return find_hazard(module.graphs[0], program).value_or("");
}

/// Moves the first step of a kind to just after the transfer has been handed out.
auto hurry(Does kind) {
  return [kind](StreamProgram& program) {
    auto& steps = program.steps;
    const auto sent = std::ranges::find(steps, Does::send, &StreamStep::kind) + 2;
    const auto moved = std::ranges::find(sent, steps.end(), kind, &StreamStep::kind);
    std::rotate(sent, moved, moved + 1);
  };
}

constexpr std::string_view kScatter = R"(
    %x = input : f32[4]
    %g = aten.sin(%x) : f32[4]
    %r = comm.reduce_scatter(%g, world=2) : f32[2]
    %sum = comm.wait(%r) : f32[2]
    return %sum)";

}  // namespace

TEST_CASE("the checker misses no event that is taken from a Llama") {
  const Module module = llama(GENERATE("use zero3", "use zero3 use schedule",
                                       "use zero3 use prefetch", "use zero2 use mixed_precision"));
  const Graph& graph = module.graphs.back();
  std::size_t events = 0;
  for (const bool backward : {false, true}) {
    const StreamProgram whole = lower_to_streams(graph, backward);
    CHECK(find_hazard(graph, whole) == std::nullopt);
    for (std::size_t event = 0; event < whole.events; ++event, ++events) {
      StreamProgram program = whole;
      remove_event(program, event);
      CAPTURE(backward, event);
      CHECK(find_hazard(graph, program));
    }
  }
  CHECK(events >= 4);
}

TEST_CASE("delayed streams run a Llama right, and miss no event that is taken from it") {
  // Threads are joined at the end, unlike a GPU's streams, so the graph itself reads its gradients.
  const std::string reading =
      " stage step, check rule read once: grad(p, g @ comm.wait(_))"
      " => insert copy = aten.clone(g) before grad(p) redirect grad(p) to copy";
  const Module module =
      llama(GENERATE("use zero3 use prefetch", "use zero3 use schedule") + reading);
  const Program::Values expected = run_step(module, {}, std::nullopt);
  for (std::uint64_t seed = 0; seed < 5; ++seed) CHECK(same(run_step(module, {}, seed), expected));
  for (const bool backward : {false, true}) {
    const std::size_t events = lower_to_streams(module.graphs.back(), backward).events;
    for (std::size_t event = 0; event < events; ++event) {
      CAPTURE(backward, event);
      CHECK(shows(module, expected, [=](StreamProgram& program) {
        if (program.backward == backward) remove_event(program, event);
      }));
    }
  }
}

TEST_CASE("the checker names each kind of hazard") {
  CHECK(hazard_after(kScatter, [](StreamProgram& p) { remove_event(p, 0); }) ==
        "'send %r' on the reduce stream writes the buffers of %r in a race with "
        "'%r = comm.reduce_scatter(%g, world=2) : f32[2]' on the compute stream");
  CHECK_CONTAINS(hazard_after(kScatter, hurry(Does::run)), "reads %r with no wait for 'send %r'");
  CHECK_CONTAINS(hazard_after(kScatter, hurry(Does::free)),
                 "lets %g be reused before the end of 'send %r'");
  CHECK_CONTAINS(hazard_after(kScatter, hurry(Does::retire)), "lets the buffers of %r be reused");
}

TEST_CASE("delayed streams turn a buffer that is freed too early into NaN") {
  const Module module = read(graph_file(kScatter));
  CHECK(shows(module, run_step(module, {}, std::nullopt), [](StreamProgram& program) {
    if (!program.backward) hurry(Does::free)(program);
  }));
}

TEST_CASE("a write waits for the transfer that still reads its buffer") {
  Run run(R"(
    %x = input : f32[2]
    %g = comm.all_gather(%x, world=2, rows=4) : f32[4]
    %zeros = aten.zero_(%x) : f32[2]
    %full = comm.wait(%g) : f32[4]
    return %full)");
  CHECK(elements(run.forward({counting(2)})[0]) == std::vector<float>{0, 1, 0, 1});
}

TEST_CASE("the host waits for a copy only if it may touch it") {
  const std::string out = R"(
    %x = input : f32[4]@cuda:0
    %going = comm.copy(%x, cpu) : f32[4]
    %h = comm.wait(%going) : f32[4]
  )";
  const auto unblock = [](StreamProgram& program) {
    for (StreamStep& step : program.steps)
      step.kind = step.kind == Does::block ? Does::wait : step.kind;
  };
  CHECK_CONTAINS(hazard_after(out + "%y = aten.sin(%h) : f32[4]\nreturn %y", unblock),
                 "touches %going on the host before the end of 'send %going'");
  CHECK_CONTAINS(hazard_after(out + "return %h", unblock), "the return touches %going");
  const Module there_and_back = read(graph_file(out + R"(
    %coming = comm.copy(%h, cuda:0) : f32[4]@cuda:0
    %y = comm.wait(%coming) : f32[4]@cuda:0
    return %y)"));
  const auto steps = lower_to_streams(there_and_back.graphs[0], false).steps;
  CHECK(std::ranges::count(steps, Does::block, &StreamStep::kind) == 0);
}

}  // namespace regraft::impl::testing
