// The names of a graph's values, packed into one buffer.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "ir/id.hpp"

namespace regraft::impl {

class NameTable {
 public:
  /// Where a name starts. 0 is the empty name.
  using Offset = std::uint32_t;

  NameTable() = default;
  NameTable(const NameTable& other) : buffer_(std::make_unique<std::string>(*other.buffer_)) {
    owners_.insert(other.owners_.begin(), other.owners_.end());
  }
  NameTable(NameTable&&) noexcept = default;
  NameTable& operator=(NameTable&&) = default;

  /// The text is valid until the next `add`.
  std::string_view text(Offset name) const { return lookup()(name); }

  ValueId owner(std::string_view name) const {
    const auto found = owners_.find(name);
    return found == owners_.end() ? ValueId() : found->second;
  }

  /// The name must be new.
  Offset add(std::string_view name, ValueId owner) {
    const auto offset = static_cast<Offset>(buffer_->size());
    buffer_->append(name).push_back('\0');
    owners_.emplace(offset, owner);
    return offset;
  }

  void set_owner(Offset name, ValueId owner) { owners_[name] = owner; }

 private:
  /// Lets the map's keys be offsets, yet be found by their text.
  struct Lookup {
    const std::string* buffer;
    std::string_view operator()(Offset name) const { return &(*buffer)[name]; }
    std::string_view operator()(std::string_view name) const { return name; }
  };
  struct Hash : Lookup {
    using is_transparent = void;
    std::size_t operator()(auto name) const {
      return boost::hash<std::string_view>()(Lookup::operator()(name));
    }
  };
  struct Equal : Lookup {
    using is_transparent = void;
    bool operator()(auto a, auto b) const { return Lookup::operator()(a) == Lookup::operator()(b); }
  };
  Lookup lookup() const { return {buffer_.get()}; }

  std::unique_ptr<std::string> buffer_ = std::make_unique<std::string>(1, '\0');
  boost::unordered_flat_map<Offset, ValueId, Hash, Equal> owners_{0, Hash{lookup()},
                                                                  Equal{lookup()}};
};

}  // namespace regraft::impl
