#pragma once

#include <cstddef>

namespace forerun {

// Zeroed, page-aligned address space that takes memory only where it is written.
class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes) { reserve(bytes); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { release(); }

  // Makes room for `bytes`. Growing discards the contents.
  void reserve(size_t bytes);

  // Gives back its memory, and keeps its addresses for any view of them.
  void discard() { discard(0, capacity_); }
  // The same for the system's pages that lie wholly in these bytes, which may then hold anything.
  void discard(size_t start, size_t end);

  template <class T = char>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void release();

  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace forerun
