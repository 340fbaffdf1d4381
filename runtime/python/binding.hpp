// What both extension modules share.
#pragma once

#include <pybind11/pybind11.h>

#include "ir/module.hpp"
#include "syntax/diagnostic.hpp"

// A vector claims to be copyable whatever it holds, and pybind11 would believe it.
template <>
struct pybind11::detail::is_copy_constructible<regraft::impl::Module> : std::false_type {};

namespace regraft::impl::python {

/// Makes the engine's errors reach Python as regraft.Error.
inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      pybind11::set_error(pybind11::module_::import("regraft._errors").attr("Error"), error.what());
    }
  });
}

}  // namespace regraft::impl::python
