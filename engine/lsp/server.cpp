// One thread reads the editor's messages, and answers from the outlines of the files, which takes
// no loading. A second loads rules for their diagnostics, and a third rewrites the graph. These two
// work on snapshots, and hold the lock only to hand in what they have found.
#include "lsp/server.hpp"

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "ir/text.hpp"
#include "lsp/answers.hpp"
#include "lsp/channel.hpp"
#include "lsp/uri.hpp"
#include "lsp/worker.hpp"

namespace regraft::impl::lsp {
namespace {

enum class Code : std::int32_t {
  parse_error = -32700,
  invalid_request = -32600,
  unknown_method = -32601,
  invalid_parameters = -32602,
  internal_error = -32603,
  not_initialized = -32002,
  cancelled = -32800,
};

const Json kAbsent;

const Json& member(const Json& object, const char* key) {
  return object.contains(key) ? object[key] : kAbsent;
}

std::string uri_in(const Json& parameters) {
  return parameters.at("textDocument").at("uri").get<std::string>();
}

/// What is known of one open file.
struct Buffer {
  int version = 0;
  std::shared_ptr<const Snapshot> snapshot;
  bool is_checked = false, is_being_tried = false;
  std::optional<Trial> trial;
  /// The requests for its lenses, which wait for the trial.
  std::vector<Json> waiting;
};

class Server {
 public:
  explicit Server(const Host& host) : host_(host), channel_(host.input, host.output) {}

  int run() {
    try {
      while (phase_ != Phase::ended) {
        const std::optional<std::string> message = channel_.receive();
        if (!message) break;
        const std::lock_guard lock(mutex_);
        handle(*message);
      }
    } catch (const Error& error) {
      const std::lock_guard lock(mutex_);
      refuse(nullptr, Code::parse_error, error.what());
      std::cerr << error.what() << '\n';
    }
    for (Worker* worker : {&checker_, &rewriter_}) worker->stop(std::chrono::milliseconds(500));
    mutex_.lock();  // for good, so that no message is left half written
    return was_shut_down_ ? 0 : 1;
  }

 private:
  enum class Phase : std::uint8_t { starting, serving, ended };

  void send(Json message) const {
    message["jsonrpc"] = "2.0";
    channel_.send(message.dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  void reply(const Json& id, Json result) const {
    send({{"id", id}, {"result", std::move(result)}});
  }
  void refuse(const Json& id, Code code, const std::string& message) const {
    send({{"id", id}, {"error", {{"code", static_cast<int>(code)}, {"message", message}}}});
  }
  void tell(const char* method, Json parameters) const {
    send({{"method", method}, {"params", std::move(parameters)}});
  }
  void tell_error(const char* method, const std::string& message) const {
    tell(method, {{"type", 1}, {"message", message}});
  }

  /// No part of a message is copied before its type is known, as copying recurses.
  void handle(const std::string& text) {
    const Json message = Json::parse(text, nullptr, false);
    if (message.is_discarded()) return refuse(nullptr, Code::parse_error, "this is not JSON");
    const Json& id = member(message, "id");
    const Json& method = member(message, "method");
    const bool responds =
        method.is_null() && (message.contains("result") || message.contains("error"));
    if (id.is_structured() || !(method.is_string() || responds)) {
      return refuse(id.is_structured() ? kAbsent : id, Code::invalid_request,
                    "a message is an object with a method, and its id is a number or a string");
    }
    const auto fail = [&](Code code, const char* cause) {
      if (responds || id.is_null()) return tell_error("window/logMessage", cause);
      refuse(id, code, cause);
    };
    try {
      files_.look_again();
      if (responds) return on_response(id, member(message, "result"));
      const auto& name = method.get_ref<const std::string&>();
      if (id.is_null()) return on_notification(name, member(message, "params"));
      on_request(id, name, member(message, "params"));
    } catch (const Json::exception& error) {
      fail(Code::invalid_parameters, error.what());
    } catch (const std::exception& error) {
      fail(Code::internal_error, error.what());
    }
  }

  void on_request(const Json& id, const std::string& method, const Json& parameters) {
    if (phase_ == Phase::starting) {
      if (method == "initialize") return reply(id, initialize(parameters));
      return refuse(id, Code::not_initialized, "the first request must be 'initialize'");
    }
    if (was_shut_down_) return refuse(id, Code::invalid_request, "the server has shut down");
    if (method == "initialize") return refuse(id, Code::invalid_request, "this is the second");
    if (method == "shutdown") {
      while (!buffers_.empty()) forget(std::string(buffers_.begin()->first));
      was_shut_down_ = true;
      return reply(id, nullptr);
    }
    const Answer answer = find_answer(method);
    if (answer == nullptr && method != "textDocument/codeLens")
      return refuse(id, Code::unknown_method, concat("unknown method '", method, "'"));
    const std::string uri = uri_in(parameters);
    if (!buffers_.contains(uri)) return reply(id, nullptr);
    if (update(uri)) ask_for_lenses_again();
    Buffer& buffer = buffers_.at(uri);
    if (answer != nullptr) {
      return reply(id, answer({files_, *buffer.snapshot, parameters, abilities_,
                               buffer.trial ? &*buffer.trial : nullptr}));
    }
    buffer.waiting.push_back(id);
    give_lenses(buffer);
  }

  void on_notification(const std::string& method, const Json& parameters) {
    if (method == "exit") phase_ = Phase::ended;
    if (phase_ != Phase::serving || was_shut_down_) return;
    if (method == "initialized") {
      ask_for_configuration();
    } else if (method == "textDocument/didOpen") {
      edit(parameters, parameters.at("textDocument").at("text").get<std::string>());
    } else if (method == "textDocument/didChange") {
      const Json& changes = parameters.at("contentChanges");
      const Json& last = changes.at(changes.size() - 1);
      if (!member(last, "range").is_null())
        throw std::runtime_error("this server takes a change as the file's whole text");
      if (buffers_.contains(uri_in(parameters)))
        edit(parameters, last.at("text").get<std::string>());
    } else if (method == "textDocument/didClose") {
      const std::string uri = uri_in(parameters);
      forget(uri);
      tell("textDocument/publishDiagnostics", {{"uri", uri}, {"diagnostics", Json::array()}});
      update_all();
    } else if (method == "textDocument/didSave" || method == "workspace/didChangeWatchedFiles") {
      update_all();
    } else if (method == "workspace/didChangeConfiguration") {
      const Json& settings = member(parameters, "settings");
      settings.empty() ? ask_for_configuration() : configure(configured_, settings);
    } else if (method == "$/cancelRequest") {
      for (Buffer& buffer : buffers_ | std::views::values) {
        if (std::erase(buffer.waiting, parameters.at("id")) > 0)
          refuse(parameters["id"], Code::cancelled, "cancelled");
      }
    }
  }

  void on_response(const Json& id, const Json& result) {
    if (id == configuration_request_ && result.is_array() && !result.empty())
      configure(configured_, result[0]);
  }

  Json initialize(const Json& parameters) {
    abilities_ = Abilities(member(parameters, "capabilities"));
    const Json& folders = member(parameters, "workspaceFolders");
    const Json& root = folders.is_array() && !folders.empty() ? member(folders[0], "uri")
                                                              : member(parameters, "rootUri");
    root_ = to_path(root.is_string() ? root.get<std::string>() : "").value_or(identity("."));
    if (const Json& editor = member(parameters, "processId"); editor.is_number_integer())
      channel_.watch(editor.get<int>());
    configure(initial_, member(parameters, "initializationOptions"));
    phase_ = Phase::serving;
    return {{"capabilities", capabilities()},
            {"serverInfo", {{"name", "regraft"}, {"version", host_.version}}}};
  }

  void ask_for_configuration() {
    if (!abilities_.gives_configuration) return;
    configuration_request_ = ++requests_;
    send({{"id", requests_},
          {"method", "workspace/configuration"},
          {"params", {{"items", Json::array({{{"section", "regraft"}}})}}}});
  }

  void ask_for_lenses_again() {
    if (abilities_.refreshes_lenses)
      send({{"id", ++requests_}, {"method", "workspace/codeLens/refresh"}});
  }

  void configure(Settings& layer, const Json& given) try {
    layer = read_settings(given).from(root_);
    update_all();
  } catch (const Error& error) {
    tell_error("window/showMessage", error.what());
  }

  void edit(const Json& parameters, std::string text) {
    const std::string uri = uri_in(parameters);
    const Json& version = member(parameters.at("textDocument"), "version");
    const fs::path unsaved = root_ / concat("unsaved_", std::hash<std::string>()(uri), ".rules");
    files_.put(uri, to_path(uri).value_or(unsaved), std::move(text));
    buffers_[uri].version = version.is_number_integer() ? version.get<int>() : 0;
    update(uri);
    update_all();
  }

  void forget(const std::string& uri) {
    if (const auto buffer = buffers_.extract(uri)) {
      for (const Json& id : buffer.mapped().waiting) reply(id, nullptr);
    }
    files_.close(uri);
    checker_.cancel(uri);
    rewriter_.cancel(uri);
  }

  void update_all() {
    bool changed = false;
    for (const std::string& uri : buffers_ | std::views::keys) changed = update(uri) || changed;
    if (changed) ask_for_lenses_again();
  }

  /// Starts on the file again if anything that it depends on has changed, and tells whether so.
  bool update(const std::string& uri) {
    Buffer& buffer = buffers_.at(uri);
    auto snapshot = std::make_shared<const Snapshot>(
        take_snapshot(files_, files_.buffers().at(uri), host_.standard_folder,
                      host_.settings.under(initial_).under(configured_)));
    if (buffer.snapshot && *buffer.snapshot == *snapshot) return false;
    const bool edited = !buffer.snapshot || buffer.snapshot->document != snapshot->document;
    buffer.snapshot = snapshot;
    buffer.trial.reset();
    buffer.is_checked = buffer.is_being_tried = false;
    rewriter_.cancel(uri);
    checker_.submit(uri, edited, [this, snapshot](const std::atomic<bool>& /*cancelled*/) {
      const std::vector<Problem> problems = problems_.find(*snapshot);
      const Document& document = *snapshot->document;
      hand_in(*snapshot, [&](Buffer& current) {
        tell("textDocument/publishDiagnostics", {{"uri", document.uri()},
                                                 {"version", current.version},
                                                 {"diagnostics", diagnostics(document, problems)}});
        current.is_checked = true;
        give_lenses(current);
      });
    });
    return true;
  }

  /// Answers the requests that wait, or else sees to it that they will be. The diagnostics come
  /// first, so rewriting does not take a processor from them.
  void give_lenses(Buffer& buffer) {
    const auto snapshot = buffer.snapshot;
    const Document& document = *snapshot->document;
    const bool has_lenses = !snapshot->settings.graph.empty() &&
                            std::ranges::any_of(document.outline().statements, &Statement::is_rule);
    if (buffer.trial || !has_lenses) {
      for (const Json& id : std::exchange(buffer.waiting, {}))
        reply(id, has_lenses ? code_lenses(document, *buffer.trial) : Json::array());
      return;
    }
    if (!buffer.is_checked || std::exchange(buffer.is_being_tried, true)) return;
    rewriter_.submit(document.uri(), !buffer.waiting.empty(),
                     [this, snapshot](const std::atomic<bool>& cancelled) {
                       std::optional<Trial> trial =
                           try_rules(*snapshot, host_.read_graph, cancelled);
                       hand_in(*snapshot, [&](Buffer& current) {
                         current.trial = std::move(trial);
                         give_lenses(current);
                       });
                     });
  }

  /// What a worker has found counts only while its snapshot is the file's latest.
  void hand_in(const Snapshot& snapshot, const std::function<void(Buffer&)>& use) {
    const std::lock_guard lock(mutex_);
    const auto buffer = buffers_.find(snapshot.document->uri());
    if (buffer != buffers_.end() && buffer->second.snapshot.get() == &snapshot) use(buffer->second);
  }

  const Host& host_;
  Channel channel_;
  /// Only the checker's thread uses it.
  ProblemFinder problems_;
  /// Guards what follows, and the channel's output.
  std::mutex mutex_;
  Phase phase_ = Phase::starting;
  bool was_shut_down_ = false;
  Abilities abilities_;
  fs::path root_;
  Settings initial_, configured_;
  int requests_ = 0, configuration_request_ = 0;
  Files files_;
  std::map<std::string, Buffer> buffers_;
  Worker checker_, rewriter_;
};

}  // namespace

void serve(const Host& host) {
  Server server(host);
  std::_Exit(server.run());
}

}  // namespace regraft::impl::lsp
