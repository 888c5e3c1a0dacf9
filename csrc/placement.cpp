#include "placement.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace forerun {

namespace {

using Mask = std::vector<unsigned long>;
constexpr size_t kMaskBits = 8192, kWordBits = 8 * sizeof(long);

Mask mask_of(const std::vector<int>& numbers) {
  Mask mask(kMaskBits / kWordBits);
  for (size_t number : numbers)
    if (number < kMaskBits) mask[number / kWordBits] |= 1ul << number % kWordBits;
  return mask;
}

void run_on(const Mask& mask) { syscall(SYS_sched_setaffinity, 0, kMaskBits / 8, mask.data()); }

void bind(uintptr_t start, uintptr_t end, int policy, const std::vector<int>& nodes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  start = (start + page - 1) / page * page, end = (end + page - 1) / page * page;
  syscall(SYS_mbind, start, end - start, policy, mask_of(nodes).data(), kMaskBits, MPOL_MF_MOVE);
}

}  // namespace

Pinned::Pinned(const Seat* seat) {
  if (!seat) return;
  Mask before = mask_of({});
  if (syscall(SYS_sched_getaffinity, 0, kMaskBits / 8, before.data()) < 0) return;
  before_ = std::move(before);
  run_on(mask_of(seat->processors));
}

Pinned::~Pinned() {
  if (!before_.empty()) run_on(before_);
}

void place_by_seat(std::span<const Seat> seats, const void* data, size_t bytes) {
  if (!spans_nodes(seats)) return;
  const auto edge = [&](size_t seat) { return uintptr_t(data) + bytes * seat / seats.size(); };
  for (size_t first = 0, end = 1; first < seats.size(); ++end) {
    if (end < seats.size() && seats[end].node == seats[first].node) continue;
    bind(edge(first), edge(end), MPOL_PREFERRED, {seats[first].node});
    first = end;
  }
}

void interleave(std::span<const Seat> seats, const void* data, size_t bytes) {
  if (!spans_nodes(seats)) return;
  std::vector<int> nodes;
  for (const Seat& seat : seats) nodes.push_back(seat.node);
  bind(uintptr_t(data), uintptr_t(data) + bytes, MPOL_INTERLEAVE, nodes);
}

}  // namespace forerun

#else

namespace forerun {

Pinned::Pinned(const Seat*) {}
Pinned::~Pinned() = default;
void place_by_seat(std::span<const Seat>, const void*, size_t) {}
void interleave(std::span<const Seat>, const void*, size_t) {}

}  // namespace forerun

#endif
