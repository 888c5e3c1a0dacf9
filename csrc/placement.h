// Which processors a pool's threads run on, and which NUMA nodes hold what they read.
//
// All of this is advice: it changes no result, and does nothing where the system refuses it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace forerun {

// A thread's place. Seats of one node are neighbours.
struct Seat {
  std::vector<int> processors;  // the hyperthreads of one core
  int node;
};

inline bool spans_nodes(std::span<const Seat> seats) {
  return !seats.empty() && seats.front().node != seats.back().node;
}

// Holds the calling thread to a seat, if one is given, for as long as this lives.
class Pinned {
 public:
  explicit Pinned(const Seat* seat);
  Pinned(const Pinned&) = delete;
  ~Pinned();

 private:
  std::vector<unsigned long> before_;
};

// Puts each seat's equal share of the memory on its node. Of a file's pages, it moves those that
// this process alone has read.
void place_by_seat(std::span<const Seat> seats, const void* data, size_t bytes);

// For memory that any thread may read, and that is yet to be written.
void interleave(std::span<const Seat> seats, const void* data, size_t bytes);

}  // namespace forerun
