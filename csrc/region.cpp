#include "region.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace forerun {

namespace {
constexpr size_t kHugePage = 2 << 20;
}

void Region::reserve(size_t bytes) {
  if (bytes <= capacity_) return;
  release();
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapping = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  data_ = mapping_ = mapping;
  mapped_ = bytes + slack;
  capacity_ = bytes;
  if (!slack) return;
  data_ = static_cast<char*>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) & (kHugePage - 1));
#ifdef MADV_HUGEPAGE
  // Only whole huge pages, so that a last partial one wastes nothing.
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Region::discard() {
  if (mapping_) madvise(mapping_, mapped_, MADV_DONTNEED);
}

void Region::release() {
  if (mapping_) munmap(mapping_, mapped_);
  data_ = mapping_ = nullptr;
  capacity_ = 0;
}

}  // namespace forerun
