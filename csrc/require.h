#pragma once

#include <stdexcept>

namespace forerun {

// Every index and size from Python passes through this, and a failure becomes a ValueError.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

template <class T>
constexpr T ceil_div(T count, T unit) {
  return (count + unit - 1) / unit;
}

}  // namespace forerun
