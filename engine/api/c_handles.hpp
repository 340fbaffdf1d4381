// What the C interface's handles hold, and how its functions fail.
#pragma once

#include <cxxabi.h>

#include "regraft/regraft.h"
#include "regraft/regraft.hpp"

struct regraft_diagnostics {
  explicit regraft_diagnostics(std::vector<regraft::Diagnostic> given = {}, bool stopped = false);
  regraft_diagnostics(const regraft_diagnostics&) = delete;

  std::vector<regraft::Diagnostic> all;
  /// They point into `all`.
  std::vector<regraft_diagnostic> views;
  std::string text;
  bool cancelled;
};

struct regraft_term {
  /// It takes the items apart once, so that a walk over a long list stays linear.
  explicit regraft_term(regraft::Term given);

  regraft::Term term;
  std::vector<regraft::Term> items;
};

namespace regraft::impl::c {

/// Stores the exception that is being handled.
void report(regraft_error error) noexcept;

/// Runs the body of a function that can fail.
auto guarded(regraft_error error, const auto& body) -> decltype(body()) {
  if (error != nullptr && *error != nullptr) return {};
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being cancelled, and catching that would abort
  } catch (...) {
    report(error);
    return {};
  }
}

/// The same for a body that gives nothing.
bool succeeds(regraft_error error, const auto& body) {
  return guarded(error, [&body] {
    body();
    return true;
  });
}

regraft_term* new_term(regraft_error error, const auto& make) {
  return guarded(error, [&make] { return new regraft_term(make()); });
}

char* copied(const std::string& text);

char* new_string(regraft_error error, const auto& make) {
  return guarded(error, [&make] { return copied(make()); });
}

template <class T>
T& need(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error({std::string("'") + name + "' is NULL"});
  return *pointer;
}

inline std::string text_of(const char* text, const char* name) { return &need(text, name); }

std::vector<regraft::Term> terms_of(regraft_term* const* items, std::size_t count);

regraft::Term list_of(const auto& items) {
  return regraft::Term::list({items.begin(), items.end()});
}

}  // namespace regraft::impl::c
