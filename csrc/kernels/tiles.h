// What the matrix and attention kernels share: tiles of rows, and reading ahead.
#pragma once

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with `rows`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
FORERUN_INLINE void with_rows(int rows, const Body& body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(Constant<Most>{});
}

#ifdef FORERUN_AVX512BW
// Skylake fetches each line's partner by itself, and has few slots for reads in flight.
constexpr int kFetchStride = 128;
#else
constexpr int kFetchStride = 64;
#endif

// One row in wide vectors runs far enough ahead for Zen 4's own prefetcher, which keeps more reads
// in flight than prefetch instructions can, and which they disturb. Zen 5 is faster with them.
FORERUN_INLINE bool one_row_needs_no_help() {
#if defined(FORERUN_AVX512) && !defined(FORERUN_EMULATED)
  return __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

// One tile's share of fetching the next stretch of memory. The tiles that reuse the present stretch
// split that job, so that memory stays busy while the later ones compute. The address is an
// integer since it may run past the data, where a prefetch does nothing.
struct ReadAhead {
  uintptr_t address;
  int bytes_per_step;

  static FORERUN_INLINE ReadAhead share(uintptr_t next, int steps, int step_bytes, int tile,
                                        int tiles) {
    const int bytes = (step_bytes + tiles - 1) / tiles;
    return {next + tile * steps * bytes, bytes};
  }

  FORERUN_INLINE void step() {
    int offset = 0;
    do {
      // Into the second-level cache, which can have more reads in flight than the first.
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
    } while ((offset += kFetchStride) < bytes_per_step);
    address += bytes_per_step;
  }
};
