// A lane is a queue of work that runs in order. Lanes run independently unless an event ties them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace regraft::impl::runtime {

/// All operators run on `compute`, and all memory is taken and given back there. All-reduces
/// have `sum`, so that those among replicas do not hold up the reduce-scatters on `reduce`.
enum class Lane : std::uint8_t { compute, gather, reduce, sum, copy };

inline constexpr std::array kLanes{Lane::compute, Lane::gather, Lane::reduce, Lane::sum,
                                   Lane::copy};
inline constexpr std::array<std::string_view, kLanes.size()> kLaneNames{"compute", "gather",
                                                                        "reduce", "sum", "copy"};

template <class T>
struct ByLane : std::array<T, kLaneNames.size()> {
  T& operator[](Lane lane) { return this->at(static_cast<std::size_t>(lane)); }
  const T& operator[](Lane lane) const { return this->at(static_cast<std::size_t>(lane)); }
};

inline std::string_view name_of(Lane lane) { return kLaneNames.at(static_cast<std::size_t>(lane)); }

}  // namespace regraft::impl::runtime
