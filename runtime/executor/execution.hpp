// One run of a routine, which can pause between its sections.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "executor/routine.hpp"
#include "streams/streams.hpp"

namespace regraft::impl::runtime {

/// The host hands out tasks, which may run later and on other threads. Only those of the compute
/// stream touch the registers and the context.
class Execution {
 public:
  /// Without arguments it runs nothing but the collectives.
  Execution(const Routine& routine, Context& context, Streams& streams,
            std::optional<Stack> arguments, const RunOptions& options);
  ~Execution();

  /// Runs the next sections, and gives the outputs, with none for those of other sections. After an
  /// exception it still runs all the remaining collectives, so that no other rank waits for ever.
  Stack run(std::size_t sections);
  Stack run() { return run(routine_.sections.size() - section_); }
  bool ended() const { return section_ == routine_.sections.size(); }

 private:
  void hand_out_until(std::size_t end);
  void hand_out(const StreamStep& step);
  const Instruction& instruction(const StreamStep& step) const;
  void reach(const Instruction& instruction);
  void execute(const Instruction& instruction, const Kernel& kernel);
  void log_results(const Instruction& instruction, RunLog& log) const;
  void send(StreamRole role, const Instruction& instruction);
  void retire(const Instruction& instruction);
  void let_go(const StreamStep& step);
  void attempt(bool communicates, const auto& work);

  const Routine& routine_;
  const RunOptions& options_;
  Context& context_;
  Streams& streams_;
  /// How many of each are behind it.
  std::size_t section_ = 0, step_ = 0, events_ = 0;
  Stack registers_, stack_;
  std::map<std::string, std::int64_t> sizes_;
  std::mutex mutex_;
  std::vector<std::optional<Transfer>> transfers_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_, cut_off_ = false;
};

}  // namespace regraft::impl::runtime
