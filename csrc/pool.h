#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace forerun {

// Runs numbered tasks on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own stretch of the tasks, so that it reads memory in one stream, and
// then helps with the others'. The caller waits only for workers that joined the job: one that the
// system displaced between jobs holds nobody up.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(stretches_.size()); }

  // Calls `body(task, thread)` for each task in [0, tasks). One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    run_erased(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Stretch {
    std::atomic<int> next{0};
    int end = 0;
  };

  void run_erased(int tasks, const void* body, Call call);
  void take_tasks(int thread);
  void serve(int thread);
  uint32_t await_job(uint32_t last_job);
  void announce();
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  int owner_process_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  alignas(128) std::atomic<uint32_t> job_{0};
  alignas(128) std::atomic<uint32_t> door_{0};  // kOpen, plus the workers inside the job
};

}  // namespace forerun
