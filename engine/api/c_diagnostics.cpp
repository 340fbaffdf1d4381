// The C interface: versions, strings and diagnostics.
#include <cstring>
#include <utility>

#include "api/c_handles.hpp"
#include "ir/text.hpp"

namespace {

/// For when there is no memory left to describe a failure.
const regraft_diagnostics kExhausted({{"there is no memory left"}});

}  // namespace

regraft_diagnostics::regraft_diagnostics(std::vector<regraft::Diagnostic> given, bool stopped)
    : all(std::move(given)),
      text(regraft::impl::join(all, "\n", regraft::render)),
      cancelled(stopped) {
  for (const regraft::Diagnostic& d : all) {
    views.push_back({static_cast<regraft_severity>(d.severity), d.message.c_str(), d.hint.c_str(),
                     d.file.c_str(), d.line_text.c_str(), d.line, d.column, d.length});
  }
}

namespace regraft::impl::c {

void report(regraft_error error) noexcept try {
  if (error == nullptr) return;
  try {
    throw;
  } catch (const Cancelled& thrown) {
    *error = new regraft_diagnostics(thrown.diagnostics(), true);
  } catch (const Error& thrown) {
    *error = new regraft_diagnostics(thrown.diagnostics());
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& thrown) {
    *error = new regraft_diagnostics({{thrown.what()}});
  } catch (...) {
    *error = new regraft_diagnostics({{"a callback threw an exception"}});
  }
} catch (const std::bad_alloc&) {
  *error = const_cast<regraft_diagnostics*>(&kExhausted);
}

char* copied(const std::string& text) {
  if (text.find('\0') != std::string::npos)
    throw Error({"this string holds a NUL; regraft_term_text gives it escaped"});
  return static_cast<char*>(std::memcpy(new char[text.size() + 1], text.c_str(), text.size() + 1));
}

}  // namespace regraft::impl::c

const char* regraft_version() { return regraft::version(); }
int regraft_interface_version() { return REGRAFT_INTERFACE_VERSION; }

void regraft_string_free(char* text) { delete[] text; }

size_t regraft_diagnostics_count(const regraft_diagnostics* all) {
  return all != nullptr ? all->views.size() : 0;
}

const regraft_diagnostic* regraft_diagnostics_at(const regraft_diagnostics* all, size_t index) {
  return index < regraft_diagnostics_count(all) ? &all->views[index] : nullptr;
}

const char* regraft_diagnostics_text(const regraft_diagnostics* all) {
  return all != nullptr ? all->text.c_str() : "";
}

bool regraft_diagnostics_cancelled(const regraft_diagnostics* all) {
  return all != nullptr && all->cancelled;
}

void regraft_diagnostics_free(regraft_diagnostics* all) {
  if (all != &kExhausted) delete all;
}
