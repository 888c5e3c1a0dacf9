#include "region.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#include "require.h"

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

void Region::discard(size_t start, size_t end) {
  const size_t page = capacity_ >= kHugePage ? kHugePage : sysconf(_SC_PAGESIZE);
  start = ceil_div(start, page) * page, end = end < capacity_ ? end / page * page : end;
#ifdef __APPLE__
  constexpr int kAdvice = MADV_FREE;  // MADV_DONTNEED frees nothing there
#else
  constexpr int kAdvice = MADV_DONTNEED;
#endif
  if (start < end) madvise(data() + start, end - start, kAdvice);
}

void Region::release() {
  if (mapping_) munmap(mapping_, mapped_);
  data_ = mapping_ = nullptr;
  capacity_ = 0;
}

}  // namespace forerun
