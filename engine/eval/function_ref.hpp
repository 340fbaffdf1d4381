// A reference to a callable that outlives it. Unlike std::function, it never allocates.
#pragma once

namespace regraft::impl {

template <class Result>
class FunctionRef {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable),
        call_([](const void* held) -> Result { return (*static_cast<const Callable*>(held))(); }) {}

  Result operator()() const { return call_(callable_); }

 private:
  const void* callable_;
  Result (*call_)(const void*);
};

}  // namespace regraft::impl
