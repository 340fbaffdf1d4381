// What each stream is for. Work on one runs in order, and only events tie two together.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace regraft::impl::runtime {

/// All operators run on `compute`, and all memory is taken and given back there. All-reduces
/// have `sum`, so that those among replicas do not hold up the reduce-scatters on `reduce`.
/// Messages between stages have `pipe`, as a receive lasts until the other stage has computed.
enum class StreamRole : std::uint8_t { compute, gather, reduce, sum, copy, pipe };

inline constexpr std::array kRoles{StreamRole::compute, StreamRole::gather, StreamRole::reduce,
                                   StreamRole::sum,     StreamRole::copy,   StreamRole::pipe};
inline constexpr std::array<std::string_view, kRoles.size()> kRoleNames{
    "compute", "gather", "reduce", "sum", "copy", "pipe"};

template <class T>
struct ByRole : std::array<T, kRoleNames.size()> {
  T& operator[](StreamRole role) { return this->at(static_cast<std::size_t>(role)); }
  const T& operator[](StreamRole role) const { return this->at(static_cast<std::size_t>(role)); }
};

inline std::string_view name_of(StreamRole role) {
  return kRoleNames.at(static_cast<std::size_t>(role));
}

}  // namespace regraft::impl::runtime
