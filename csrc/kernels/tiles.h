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

#if defined(FORERUN_AVX512) && !defined(FORERUN_EMULATED)
FORERUN_INLINE bool is_ice_lake() { return __builtin_cpu_is("icelake-server"); }
FORERUN_INLINE bool is_zen4() { return __builtin_cpu_is("amdfam19h"); }
FORERUN_INLINE bool is_zen5() { return __builtin_cpu_is("amd") && !is_zen4(); }  // or later
constexpr bool kMayFetchNear = true;
#else
FORERUN_INLINE bool is_ice_lake() { return false; }
FORERUN_INLINE bool is_zen4() { return false; }
FORERUN_INLINE bool is_zen5() { return false; }
constexpr bool kMayFetchNear = false;
#endif

// One tile's share of fetching the next stretch of memory. The tiles that reuse the present stretch
// split that job, so that memory stays busy while the later ones compute. The address is an
// integer since it may run past the data, where a prefetch does nothing.
struct ReadAhead {
  uintptr_t address;
  int bytes_per_step;
  int apart = 0;         // from one stream to the next
  int half = 0;          // if there is one, the stretch is fetched from there too
  bool is_near = false;  // into the first-level cache

  static FORERUN_INLINE ReadAhead first_share(uintptr_t next, int steps, int step_bytes, int tiles,
                                              int apart) {
    // Ice Lake reads a sixth faster if prefetches go to its first-level cache, from several pages
    // at once. Zen 5 gains a twentieth from the first of these alone.
    const bool halves = is_ice_lake() && step_bytes >= 256 * tiles;
    const int bytes = ((step_bytes >> halves) + tiles - 1) / tiles;
    return {next, bytes, apart, halves * steps * step_bytes / 2, is_zen5()};
  }

  template <int Streams = 1>
  FORERUN_INLINE void step() {
    const auto fetch = [&](int start, auto level) {
      int offset = 0;
      do {
        for (int stream = 0; stream < Streams; ++stream)
          __builtin_prefetch(
              reinterpret_cast<const void*>(address + start + stream * apart + offset), 0,
              level.value);
      } while ((offset += kFetchStride) < bytes_per_step);
    };
    if (kMayFetchNear && half)
      fetch(0, Constant<3>{}), fetch(half, Constant<3>{});
    else if (kMayFetchNear && is_near)
      fetch(0, Constant<3>{});
    else
      fetch(0, Constant<2>{});  // into the second level, which can have more reads in flight
    address += bytes_per_step;
  }
};
