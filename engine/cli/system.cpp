#include "cli/system.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "ir/text.hpp"
#include "syntax/diagnostic.hpp"

namespace regraft::impl::cli {
namespace {

namespace fs = std::filesystem;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int number() const { return number_; }

 private:
  int number_;
};

class HeldInterrupts {
 public:
  HeldInterrupts() {
    sigset_t held;
    sigemptyset(&held);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) sigaddset(&held, signal);
    sigprocmask(SIG_BLOCK, &held, &before_);
  }
  HeldInterrupts(const HeldInterrupts&) = delete;
  ~HeldInterrupts() { sigprocmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

std::string cause(int error) { return std::generic_category().message(error); }

}  // namespace

fs::path standard_folder() {
  if (const char* folder = std::getenv("REGRAFT_RULES")) return folder;
  std::error_code unresolved;
  const fs::path own = fs::read_symlink("/proc/self/exe", unresolved).parent_path();
  return fs::weakly_canonical(own / REGRAFT_WAY_TO_RULES, unresolved);
}

std::string python_command() {
  const char* chosen = std::getenv("REGRAFT_PYTHON");
  return chosen != nullptr ? chosen : "python3";
}

void hand_over_to_python(std::span<char*> arguments) {
  const std::string python = python_command();
  // Without the check, a missing package would surface as Python's own traceback.
  std::vector<std::string> words{
      python, "-c",
      "import importlib.util, runpy, sys\n"
      "del sys.path[0]\n"
      "if not importlib.util.find_spec('regraft'):\n"
      "    sys.exit('regraft: error: this command needs the Python package regraft, which '\n"
      "             f'{sys.executable} lacks; set REGRAFT_PYTHON to a Python that has it')\n"
      "runpy.run_module('regraft', run_name='__main__', alter_sys=True)"};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(python.c_str(), pointers.data());
  throw Error({.message = concat("this command needs Python, and ", python,
                                 " did not start: ", cause(errno)),
               .hint = "set REGRAFT_PYTHON to a Python that has PyTorch and regraft"});
}

std::vector<fs::path> find_files(std::span<const std::string> paths,
                                 const std::vector<std::string>& extensions) {
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    if (std::error_code missing; !fs::is_directory(path, missing)) {
      files.emplace_back(path);
      continue;
    }
    for (fs::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
      const fs::path& found = entry->path();
      if (found.filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (std::ranges::count(extensions, found.extension().string()) > 0 &&
                 entry->is_regular_file()) {
        files.push_back(path == "." ? found.lexically_relative(path) : found);
      }
    }
  }
  if (files.empty()) {
    throw Error(
        {.message = concat("there is no ", join(extensions, " or "), " file in ", join(paths))});
  }
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

void print_out(std::string text) { Output("-", std::move(text)).publish(); }

void write_file(const std::string& path, std::string text) {
  std::optional<HeldInterrupts> held;
  if (std::error_code missing; path != "-" && !fs::is_other(path, missing)) held.emplace();
  Output(path, std::move(text)).publish();
}

Output::Output(std::string path, std::string text) : path_(std::move(path)) {
  struct stat existing{};
  const bool exists = path_ != "-" && stat(path_.c_str(), &existing) == 0;
  if (exists && S_ISDIR(existing.st_mode)) fail(EISDIR);
  if (path_ == "-" || (exists && !S_ISREG(existing.st_mode))) {
    pending_ = std::move(text);
    return;
  }
  if (exists && access(path_.c_str(), W_OK) != 0) fail(errno);
  std::error_code unresolved;
  target_ = exists ? fs::canonical(path_, unresolved) : fs::path(path_);  // keeps a link a link
  const fs::path name =
      target_.parent_path() / concat(".regraft-", getpid(), "-", hash_value(target_));
  const Descriptor file(open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) fail(errno);
  try {
    write_all(file.number(), text);
    if (exists) fchmod(file.number(), existing.st_mode);
    if (fsync(file.number()) != 0) fail(errno);
  } catch (...) {
    unlink(name.c_str());
    throw;
  }
  temporary_ = name;
}

Output::Output(Output&& other) noexcept
    : path_(std::move(other.path_)),
      target_(std::move(other.target_)),
      temporary_(std::exchange(other.temporary_, {})),
      pending_(std::move(other.pending_)) {}

Output::~Output() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void Output::publish() {
  if (path_ == "-") {
    write_all(STDOUT_FILENO, pending_);
  } else if (temporary_.empty()) {
    const Descriptor device(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
    if (device.number() < 0) fail(errno);
    write_all(device.number(), pending_);
  } else {
    if (rename(temporary_.c_str(), target_.c_str()) != 0) fail(errno);
    temporary_.clear();
  }
}

void Output::fail(int error) const {
  throw Error({.message = "cannot write the file: " + cause(error),
               .file = path_ == "-" ? "<stdout>" : path_});
}

void Output::write_all(int descriptor, std::string_view text) const {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) fail(errno);
    if (written > 0) text.remove_prefix(static_cast<std::size_t>(written));
  }
}

}  // namespace regraft::impl::cli
