#include "pool.h"

#include <unistd.h>

#include <algorithm>

#include "require.h"

namespace forerun {

namespace {

constexpr uint64_t kCountMask = (1 << 24) - 1;  // the bits below a job's number
// Long enough to bridge the Python between two passes, since waking a thread costs far more.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

constexpr auto kLongShare = std::chrono::microseconds(100);  // beside which looking costs little

// Returns true now and then, after giving the core to any thread that waits for it.
bool relax(unsigned spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (spins % 256) return false;
  std::this_thread::yield();
  return true;
}

size_t checked(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

Pool::Pool(int threads, std::vector<Seat> seats)
    : stretches_(checked(threads)), seats_(std::move(seats)), owner_process_(getpid()) {
  require(seats_.empty() || seats_.size() == stretches_.size(), "each thread needs one seat");
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  if (getpid() != owner_process_) {
    // A forked child has no workers to join, and destroying their handles would abort it.
    new std::vector<std::thread>(std::move(workers_));
    return;
  }
  stopping_ = true;
  announce(0);
  for (std::thread& worker : workers_) worker.join();
}

void Pool::announce(int tasks) {
  job_ = (job_.load(std::memory_order_relaxed) | kCountMask) + 1 + tasks;
  if (sleepers_) ++bell_, bell_.notify_all();
}

void Pool::run_erased(int tasks, const void* body, Call call) {
  if (timings_ && tasks > 1) return run_timed(tasks, body, call);
  if (tasks <= 1 || workers_.empty() || uint64_t(tasks) > kCountMask) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  tasks_given_ += tasks;
  announce(tasks);
  const uint64_t job = job_.load(std::memory_order_relaxed);
  take_share(job, 0);
  if (all_finished()) return;
  for (int owner = 1; owner < threads(); ++owner) take_stretch(job, owner, 0);
  for (unsigned spins = 1; !all_finished(); ++spins) relax(spins);
}

bool Pool::all_finished() const {
  uint64_t total = 0;
  for (const Stretch& own : stretches_) total += own.finished.load(std::memory_order_acquire);
  return total == tasks_given_;
}

void Pool::take_share(uint64_t job, int thread) {
  const Clock::time_point start = Clock::now();
  take_stretch(job, thread, thread);
  const bool is_long = Clock::now() - start > kLongShare;
  for (int offset = 1; offset < threads(); offset += is_long ? 1 : offset)
    take_stretch(job, (thread + offset) % threads(), thread);
}

// A job cannot end while a task of it is taken, so only then are `body_` and `call_` read.
void Pool::take_stretch(uint64_t job, int owner, int thread) {
  const uint64_t tasks = job & kCountMask, number = job - tasks;
  const auto edge = [&](int index) { return ceil_div<uint64_t>(tasks * index, threads()); };
  const uint64_t first = edge(owner), size = edge(owner + 1) - first;
  if (!size) return;
  std::atomic<uint64_t>&taken = stretches_[owner].taken, &finished = stretches_[thread].finished;
  uint64_t done = 0;
  for (uint64_t seen = taken.load(std::memory_order_relaxed);;) {
    // An earlier job's mark counts as none, and a later job's as more than all.
    const uint64_t count = std::max<int64_t>(seen - number, 0);
    if (count >= size) break;
    if (!taken.compare_exchange_weak(seen, number + count + 1, std::memory_order_relaxed)) continue;
    call_(body_, static_cast<int>(first + count), thread);
    seen = number + count + 1, ++done;
  }
  if (done)
    finished.store(finished.load(std::memory_order_relaxed) + done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const Pinned pinned = pin(thread);
  for (uint64_t job = await_job(0); !stopping_; job = await_job(job)) take_share(job, thread);
}

uint64_t Pool::await_job(uint64_t last_job) {
  const auto deadline = Clock::now() + kSpinTime;
  for (unsigned spins = 1; job_ == last_job; ++spins) {
    if (relax(spins) && Clock::now() > deadline) {
      const uint32_t rung = bell_;
      ++sleepers_;
      if (job_ == last_job) bell_.wait(rung);
      --sleepers_;
    }
  }
  return job_;
}

void Pool::start_timing() {
  timings_.emplace();
  lap();
}

Pool::Timings Pool::stop_timing() {
  require(timings_.has_value(), "the pool is not being timed");
  timings_->push_back({lap(), {}});
  return *std::exchange(timings_, std::nullopt);
}

void Pool::run_timed(int tasks, const void* body, Call call) {
  const float alone = lap();
  std::vector<float>& own = timings_->emplace_back(alone, std::vector<float>(tasks)).second;
  lap();
  for (int task = 0; task < tasks; ++task) call(body, task, 0), own[task] = lap();
}

float Pool::lap() {
  const Clock::time_point now = Clock::now();
  return std::chrono::duration<float>(now - std::exchange(lap_start_, now)).count();
}

}  // namespace forerun
