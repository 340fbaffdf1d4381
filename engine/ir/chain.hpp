// A range over an intrusive list, given the function that steps from one id to the next.
#pragma once

#include <cstddef>
#include <iterator>
#include <ranges>

namespace regraft::impl {

template <class Owner, class Id, Id (Owner::*Step)(Id) const>
class Chain : public std::ranges::view_interface<Chain<Owner, Id, Step>> {
 public:
  struct iterator {
    using value_type = Id;
    using reference = Id;
    using pointer = void;
    using difference_type = std::ptrdiff_t;
    using iterator_category = std::forward_iterator_tag;

    const Owner* owner = nullptr;
    Id current = {};

    Id operator*() const { return current; }
    iterator& operator++() {
      current = (owner->*Step)(current);
      return *this;
    }
    iterator operator++(int) {
      const iterator before = *this;
      ++*this;
      return before;
    }
    friend bool operator==(const iterator& a, const iterator& b) { return a.current == b.current; }
  };

  Chain(const Owner& owner, Id first) : begin_{&owner, first} {}
  iterator begin() const { return begin_; }
  iterator end() const { return {}; }

 private:
  iterator begin_;
};

}  // namespace regraft::impl
