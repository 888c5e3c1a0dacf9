#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "region.h"
#include "require.h"

namespace forerun {

// Rows of hidden states that outlive a pass. They take memory only once they are written.
class States {
 public:
  States(int rows, int width) : rows_(rows), width_(width) {
    require(rows > 0 && width > 0 && width <= 1 << 20, "the states' size is out of range");
    memory_.reserve(sizeof(float) * rows * width);
  }

  int width() const { return width_; }
  bool has(int row) const { return row >= 0 && row < rows_; }
  float* operator[](int row) const { return memory_.data<float>() + size_t(row) * width_; }

  void copy(int from, int to) {
    require(has(from) && has(to), "a row lies outside the states");
    if (from != to) std::copy_n((*this)[from], width_, (*this)[to]);
  }

  std::span<uint8_t> bytes_of(int row) const {
    require(has(row), "a row lies outside the states");
    return {reinterpret_cast<uint8_t*>((*this)[row]), sizeof(float) * width_};
  }

 private:
  int rows_, width_;
  Region memory_;
};

}  // namespace forerun
