// What both extension modules share.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "ir/module.hpp"
#include "syntax/diagnostic.hpp"

// A vector claims to be copyable whatever it holds, and pybind11 would believe it.
template <>
struct pybind11::detail::is_copy_constructible<regraft::impl::Module> : std::false_type {};

namespace regraft::impl::python {

/// A message may quote a path, whose bytes need not be UTF-8.
inline pybind11::object lenient(const std::string& text) {
  return pybind11::bytes(text).attr("decode")("utf-8", "backslashreplace");
}

inline pybind11::tuple to_python(const std::vector<Diagnostic>& diagnostics) {
  const pybind11::object type =
      pybind11::module_::import("regraft._support.errors").attr("Diagnostic");
  constexpr std::array kSeverities{"error", "warning", "note"};
  pybind11::list all;
  for (const Diagnostic& d : diagnostics) {
    all.append(type(kSeverities.at(static_cast<std::size_t>(d.severity)), lenient(d.message),
                    lenient(d.hint), lenient(d.file), d.line, d.column, lenient(render(d))));
  }
  return all;
}

/// An exception's type says what the command's "regraft: error: " does.
inline std::string message_of(const Error& error) {
  const std::string text = error.what();
  const std::string prefix = render({});
  return text.starts_with(prefix) ? text.substr(prefix.size()) : text;
}

/// Makes the engine's errors reach Python as regraft.Error.
inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      const pybind11::object type =
          pybind11::module_::import("regraft._support.errors").attr("Error");
      const pybind11::object raised = type(lenient(message_of(error)));
      raised.attr("diagnostics") = to_python(error.diagnostics());
      pybind11::set_error(type, raised);
    }
  });
}

}  // namespace regraft::impl::python
