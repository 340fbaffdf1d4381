// Each stream has a vector clock, which says how many steps of every stream certainly precede its
// next. Two accesses to one buffer, of which one writes, must be ordered by those clocks. A free
// counts as a write on the compute stream, as that stream's next operator may be given the same
// memory.
//
// What a step touches follows from the graph alone, and not from what the lowering meant.
#include "streams/stream_checker.hpp"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "ir/text.hpp"

namespace regraft::impl::runtime {
namespace {

using Kind = StreamStep::Kind;
using Clock = ByRole<std::size_t>;

struct Hazard : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Mode : std::uint8_t { reads, writes, frees };

struct Buffer {
  std::string name;
  /// Each stream's last step that read it, and that wrote it. Steps count from 1.
  Clock read{}, written{};
  /// The last step that copied it between the host and a GPU.
  std::size_t copied = 0;
  int values = 0;
};

void join(Clock& clock, const Clock& other) {
  std::ranges::transform(clock, other, clock.begin(),
                         [](auto a, auto b) { return std::max(a, b); });
}

class Checker {
 public:
  Checker(const Graph& graph, const StreamProgram& program)
      : graph_(graph), program_(program), held_(graph.value_capacity()), events_(program.events) {}

  void check() {
    begin(StreamRole::compute);
    for (const ValueId value : program_.inputs) define(value, true);
    for (const StreamStep& step : program_.steps) {
      begin(step.role);
      take(step);
    }
    begin(StreamRole::compute);
    for (const ValueId value : program_.kept) use(value);
    if (!staging_.empty()) fail("leaves ", staging_.begin()->second.name, " behind");
    // The caller may do anything with what is left.
    for (auto& [index, buffer] : buffers_) {
      access(buffer, Mode::writes);
      if (!copy_stream_owns(graph_, ValueId{index})) access_on_host(buffer);
    }
  }

 private:
  void begin(StreamRole role) {
    role_ = role;
    join(clocks_[role], host_);
    clocks_[role][role] = ++now_;
  }

  void take(const StreamStep& step) {
    switch (step.kind) {
      case Kind::run: return run(step.node);
      case Kind::send: return send(step.node);
      case Kind::record: events_.at(step.event) = clocks_[role_]; return;
      case Kind::wait: return join(clocks_[role_], event(step));
      case Kind::block: return join(host_, event(step));
      case Kind::retire:
        access(staging(step.node), Mode::frees);
        staging_.erase(step.node.index);
        return;
      case Kind::drop:
      case Kind::free: return let_go(step);
    }
  }

  void run(NodeId node) {
    const Traits& traits = graph_.op(node).traits;
    const bool transfers = transfer_role(graph_.op(node)).has_value();
    for (const UseId operand : graph_.operands(node)) {
      Buffer& buffer = use(graph_.value(operand));
      if (traits.view || traits.releases) continue;
      access(buffer, graph_.parameter(operand).kind.written ? Mode::writes : Mode::reads);
      if (!traits.waits && !host_side(graph_, node)) access_on_host(buffer);
    }
    for (const ValueId value : graph_.results(node)) define(value, !aliased_use(graph_, value));
    if (!transfers) return;
    staging_[node.index].name = "the buffers of " + describe(graph_, node);
    access(staging(node), Mode::writes);
  }

  void send(NodeId node) {
    access(staging(node), Mode::writes);
    for (const UseId operand : graph_.operands(node)) {
      if (!graph_.op(node).traits.buffered) access(use(graph_.value(operand)), Mode::reads);
    }
    for (const ValueId value : graph_.results(node)) access(use(value), Mode::writes);
    if (const ValueId own = host_side(graph_, node)) use(own).copied = now_;
  }

  void define(ValueId value, bool fills) {
    held_[value.index] = true;
    Buffer& buffer = use(value);
    buffer.name = concat("%", graph_.name(buffer_of(graph_, value)));
    ++buffer.values;
    if (fills) access(buffer, Mode::writes);
  }

  void let_go(const StreamStep& step) {
    Buffer& buffer = use(step.value);
    held_[step.value.index] = false;
    if (--buffer.values == 0) {
      access(buffer, Mode::frees);
    } else if (step.kind == Kind::free) {
      fail("frees ", buffer.name, ", of which a view is still held");
    }
  }

  void access(Buffer& buffer, Mode mode) {
    for (const StreamRole other : kRoles) {
      const std::size_t known = clocks_[role_][other];
      const std::size_t last =
          std::max(buffer.written[other], mode == Mode::reads ? 0 : buffer.read[other]);
      if (last <= known) continue;
      if (mode == Mode::reads) fail("reads ", buffer.name, " with no wait for ", place(last));
      if (mode == Mode::writes) fail("writes ", buffer.name, " in a race with ", place(last));
      fail("lets ", buffer.name, " be reused before the end of ", place(last));
    }
    (mode == Mode::reads ? buffer.read : buffer.written)[role_] = now_;
  }

  /// The CPU does not wait for what the GPU's compute stream waits for.
  void access_on_host(const Buffer& buffer) const {
    if (buffer.copied > host_[StreamRole::copy])
      fail("touches ", buffer.name, " on the host before the end of ", place(buffer.copied));
  }

  Buffer& use(ValueId value) {
    if (!held_[value.index]) fail("uses %", graph_.name(value), ", which is not held");
    return buffers_[buffer_of(graph_, value).index];
  }

  Buffer& staging(NodeId node) {
    const auto found = staging_.find(node.index);
    if (found == staging_.end()) fail("finds ", describe(graph_, node), " not under way");
    return found->second;
  }

  const Clock& event(const StreamStep& step) const {
    if (!events_.at(step.event)) fail("waits for an event that is not recorded");
    return *events_[step.event];
  }

  std::string place(std::size_t time) const {
    if (time == 1) return "the caller";
    if (time - 2 == program_.steps.size()) return "the return";
    const StreamStep& step = program_.steps[time - 2];
    return concat("'", to_string(graph_, step), "' on the ", name_of(step.role), " stream");
  }

  [[noreturn]] void fail(const auto&... parts) const {
    throw Hazard(concat(place(now_), " ", parts...));
  }

  const Graph& graph_;
  const StreamProgram& program_;
  std::size_t now_ = 0;
  StreamRole role_ = StreamRole::compute;
  ByRole<Clock> clocks_{};
  /// What the host knows to have ended, and so every step that it hands out later.
  Clock host_{};
  std::vector<bool> held_;
  std::vector<std::optional<Clock>> events_;
  /// By the value that owns it, and by the transfer's node.
  std::map<std::uint32_t, Buffer> buffers_, staging_;
};

}  // namespace

std::optional<std::string> find_hazard(const Graph& graph, const StreamProgram& program) try {
  Checker(graph, program).check();
  return std::nullopt;
} catch (const Hazard& hazard) {
  return hazard.what();
}

}  // namespace regraft::impl::runtime
