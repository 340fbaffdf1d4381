// The command's host: a Python process that reads and writes ONNX models, and that asks onnx,
// onnxruntime or PyTorch what no dialect says. It starts at the first question.
//
// A question is a verb and two arguments, and an answer a status and a text. Each of them ends in
// a zero byte. regraft/_cli/host.py is the other end.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "edit/oracle.hpp"

namespace regraft::impl::cli {

class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host();

  /// The model as the text of a graph file. These two throw an `Error`.
  std::string read_model(const std::string& path);
  /// Writes the model that was read last, with this graph in the place of its own.
  void write_model(const std::string& path, std::string_view graph);

  /// It must not outlive the host.
  Oracle oracle(const std::shared_ptr<const Dialects>& dialects);

 private:
  struct Answer {
    /// "ok", "refused", "unknown", "missing" for a package that is not there, or "error".
    std::string status, text;
  };

  void start();
  Answer ask(std::string_view verb, std::string_view first, std::string_view second = {});
  const Answer& ask_once(std::string_view verb, const Module& question);
  static const std::string& required(const Answer& answer, const std::string& file = {});

  pid_t process_ = 0;
  std::FILE* channel_ = nullptr;
  /// Why Python cannot be the host at all, once it has said so.
  std::string absence_;
  std::map<std::string, Answer> answers_;
};

}  // namespace regraft::impl::cli
