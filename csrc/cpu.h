#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "products.h"
#include "region.h"
#include "require.h"

namespace forerun {

// The instruction sets that this machine runs, fastest first.
std::vector<const Kernels*> supported_kernels();

// One instruction set's kernels, with the threads and the scratch memory that run them.
struct Cpu {
  Cpu(const Kernels& kernels, int threads, std::vector<Seat> seats)
      : kernels(kernels), pool(threads, std::move(seats)) {}

  static constexpr int kTaskFloats = 8192;

  // Calls `body(row)` for each row. Little work stays on this thread, where it is done sooner.
  template <class Body>
  void for_rows(int rows, int width, const Body& body) {
    const bool is_little = int64_t{rows} * width <= 2 * kTaskFloats;
    const int rows_per_task = is_little ? std::max(rows, 1) : ceil_div(kTaskFloats, width);
    pool.run(ceil_div(rows, rows_per_task), [&](int task, int) {
      for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row)
        body(row);
    });
  }

  const Kernels& kernels;
  std::mutex busy;  // held by whoever uses the members below
  Pool pool;
  Products products;
  Region scratch;
  Region expert_rows;
};

}  // namespace forerun
