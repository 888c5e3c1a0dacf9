// Vector types and the operations that need no particular instruction. Define kLanes first.
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
// Twice kLanes 16-bit integers that fill a whole vector.
using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));

#define FORERUN_INLINE inline __attribute__((always_inline))
#ifdef FORERUN_EMULATED
#define FORERUN_UNROLL  // unrolled emulations take minutes to compile
#else
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#endif

template <class T>
FORERUN_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FORERUN_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Puts a value in a register, here and now. Otherwise GCC loads it again for each use, or regroups
// a run of additions until every register spills.
template <class Vector>
FORERUN_INLINE void settle([[maybe_unused]] Vector& value) {
#if defined(__AVX2__) && !defined(FORERUN_EMULATED)
  asm volatile("" : "+v"(value));
#endif
}

FORERUN_INLINE Floats splat(float value) { return value - Floats{}; }
FORERUN_INLINE Words splat(uint32_t value) { return value + Words{}; }

// Loads the first `count` lanes, which may be none or more than all.
FORERUN_INLINE Floats load_some(const float* from, int count, float rest = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value = splat(rest);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

FORERUN_INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

template <class T>
FORERUN_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FORERUN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// These mean just the same, NaNs included, but GCC would compare and then blend.
#if (defined(FORERUN_AVX512) || defined(FORERUN_AVX512BW)) && !defined(FORERUN_EMULATED)
FORERUN_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FORERUN_INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#elif defined(FORERUN_AVX2) && !defined(FORERUN_EMULATED)
FORERUN_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FORERUN_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

FORERUN_INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffffu); }
FORERUN_INLINE Floats to_floats(Words value) {
  return __builtin_convertvector(Ints(value), Floats);
}

// Adding this to a float below 2^22 rounds it, and leaves the integer in the low bits.
constexpr float kRounder = 12582912.0f;

FORERUN_INLINE Floats rounded(Floats value) { return (value + kRounder) - kRounder; }
FORERUN_INLINE Words to_integers(Floats value) {
  return Words(value + kRounder) - Words(splat(kRounder));
}

FORERUN_INLINE Ints lane_numbers() {
  Ints numbers{};
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Gives each lane the value of the lane whose number differs in the bit `distance`.
template <class Vector>
FORERUN_INLINE Vector exchange(Vector value, int distance) {
#ifdef __clang__
  Vector result{};
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value[lane ^ distance];
  return result;
#else
  return __builtin_shuffle(value, lane_numbers() ^ distance);
#endif
}

template <class Vector>
FORERUN_INLINE auto sum_of_lanes(Vector value) {
  FORERUN_UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) value += exchange(value, distance);
  return +value[0];
}

FORERUN_INLINE float largest_lane(Floats value) {
  FORERUN_UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2)
    value = larger(value, exchange(value, distance));
  return value[0];
}
