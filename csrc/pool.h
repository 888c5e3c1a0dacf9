#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "placement.h"

namespace forerun {

// Runs numbered tasks on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own stretch of the tasks, so that it reads memory in one stream, and
// then helps the threads 1, 2, 4, ... places on, or all of them in a long job. No word is written
// by every thread. The caller
// takes whatever is left, so a worker that the system displaced between jobs holds nobody up.
class Pool {
 public:
  // For each job, the seconds that the caller spent alone before it, and those of each task.
  using Timings = std::vector<std::pair<float, std::vector<float>>>;

  // `seats` has one for each thread, or none.
  Pool(int threads, std::vector<Seat> seats);
  ~Pool();

  int threads() const { return static_cast<int>(stretches_.size()); }
  std::span<const Seat> seats() const { return seats_; }
  // The caller keeps this for a whole pass.
  Pinned pin(int thread = 0) const { return Pinned(seats_.empty() ? nullptr : &seats_[thread]); }

  // Calls `body(task, thread)` for each task in [0, tasks). One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    run_erased(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  // Between these two the caller runs every task, to show what more cores would have to share.
  void start_timing();
  Timings stop_timing();

 private:
  using Call = void (*)(const void*, int, int);
  using Clock = std::chrono::steady_clock;
  struct Stretch {
    // A job's number above the count of tasks taken in it, so that nobody has to reset it.
    alignas(128) std::atomic<uint64_t> taken{0};
    alignas(128) std::atomic<uint64_t> finished{0};  // by its thread, in all jobs
  };

  void run_erased(int tasks, const void* body, Call call);
  void run_timed(int tasks, const void* body, Call call);
  float lap();
  void take_share(uint64_t job, int thread);
  void take_stretch(uint64_t job, int owner, int thread);
  bool all_finished() const;
  void serve(int thread);
  uint64_t await_job(uint64_t last_job);
  void announce(int tasks);
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<Seat> seats_;
  std::vector<std::thread> workers_;
  int owner_process_;
  std::optional<Timings> timings_;
  Clock::time_point lap_start_;
  alignas(128) uint64_t tasks_given_ = 0;
  alignas(128) std::atomic<uint64_t> job_{0};  // its number, above its count of tasks
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> bell_{0};
};

}  // namespace forerun
