#include "cli/host.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>
#include <vector>

#include "cli/system.hpp"
#include "edit/refusal.hpp"
#include "syntax/graph_lines.hpp"
#include "syntax/graph_printer.hpp"

namespace regraft::impl::cli {
namespace {

/// The host talks on its standard input, and all that its libraries print goes to standard error.
constexpr const char* kProgram =
    "import importlib.util, os, sys\n"
    "del sys.path[0]\n"
    "if not importlib.util.find_spec('regraft'):\n"
    "    os.write(0, f'absent\\0{sys.executable} has no regraft\\0'.encode())\n"
    "    sys.exit()\n"
    "from regraft._cli.host import serve\n"
    "serve()";

void send_all(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;  // the missing answer tells
    if (sent > 0) bytes.remove_prefix(static_cast<std::size_t>(sent));
  }
}

std::string receive(std::FILE* channel) {
  std::string field;
  for (int byte = 0; (byte = getc_unlocked(channel)) != 0; field += static_cast<char>(byte)) {
    if (byte == EOF)
      throw Error({.message = "the Python process that reads models and runs operators has ended"});
  }
  return field;
}

Term without_strides(const Term& type) {
  const auto* tensor = type.get<TensorType>();
  return tensor != nullptr ? TensorType{tensor->dtype, tensor->shape, tensor->device} : type;
}

List list_in(const std::string& text) try {
  return parse_term(text).as<List>();
} catch (const Fault& fault) {  // it points into text that is about to go
  throw Error({.message = concat("Python's answer does not read: ", fault.what())});
}

}  // namespace

Host::~Host() {
  if (channel_ != nullptr) std::fclose(channel_);  // NOLINT(cert-err33-c): it was only read
  if (process_ != 0) waitpid(process_, nullptr, 0);
}

void Host::start() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "socketpair");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  std::array<std::string, 3> words{python_command(), "-c", kProgram};
  std::array<char*, 4> pointers{words[0].data(), words[1].data(), words[2].data(), nullptr};
  std::vector<char*> variables;
  for (char** each = environ; *each != nullptr; ++each) variables.push_back(*each);
  // Protobuf copies all weights twice, and most of that time would go to page faults.
  std::string huge_pages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
  if (std::getenv("GLIBC_TUNABLES") == nullptr) variables.push_back(huge_pages.data());
  variables.push_back(nullptr);
  if (posix_spawnp(&process_, pointers[0], &actions, nullptr, pointers.data(), variables.data()) !=
      0)
    process_ = 0;
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  channel_ = fdopen(ends[0], "r");
}

Host::Answer Host::ask(std::string_view verb, std::string_view first, std::string_view second) {
  if (channel_ == nullptr) start();
  if (process_ == 0) return {"missing", concat(python_command(), " did not start")};
  if (!absence_.empty()) return {"missing", absence_};
  for (const std::string_view field : {verb, first, second})
    send_all(fileno(channel_), std::string(field) + '\0');
  Answer answer{receive(channel_)};
  answer.text = receive(channel_);
  if (answer.status != "absent") return answer;
  absence_ = answer.text;
  return {"missing", absence_};
}

const Host::Answer& Host::ask_once(std::string_view verb, const Module& question) {
  const std::string text = print(question);
  const std::string key = concat(verb, text);
  if (!answers_.contains(key)) answers_[key] = ask(verb, text);
  return answers_[key];
}

const std::string& Host::required(const Answer& answer, const std::string& file) {
  if (answer.status == "error") throw Error({.message = answer.text, .file = file});
  if (answer.status != "missing") return answer.text;
  throw Error({.message = concat("this needs Python and its packages, but ", answer.text),
               .hint = "install them, or set REGRAFT_PYTHON to a Python that has them"});
}

std::string Host::read_model(const std::string& path) { return required(ask("read", path), path); }

void Host::write_model(const std::string& path, std::string_view graph) {
  required(ask("write", path, graph), path);
}

Oracle Host::oracle(const std::shared_ptr<const Dialects>& dialects) {
  const auto types = [this, dialects](const Graph& graph, const Operator& op,
                                      const List& arguments) -> std::optional<List> {
    if (!op.standard || std::ranges::any_of(arguments, &Term::is<GraphName>)) return std::nullopt;
    const Answer& answer = ask_once("types", untyped_excerpt(graph, op, arguments, dialects));
    if (answer.status == "refused") refuse(op.name, " rejects its arguments: ", answer.text);
    if (answer.status == "unknown" || answer.status == "missing") return std::nullopt;
    List found = list_in(required(answer));
    if (!graph.header().exact_strides)
      std::ranges::transform(found, found.begin(), without_strides);
    return found;
  };
  const auto evaluate = [this](const Module& question) -> std::optional<List> {
    const Graph& graph = question.graphs.back();
    if (!graph.op(graph.previous(graph.last())).standard) return std::nullopt;
    const Answer& answer = ask_once("evaluate", question);
    return answer.status == "unknown" ? std::nullopt : std::optional(list_in(required(answer)));
  };
  return {.types = types, .evaluate = evaluate, .is_last_resort = true};
}

}  // namespace regraft::impl::cli
