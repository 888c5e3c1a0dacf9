// Measures what the machine can do at all: read memory, and multiply-add bytes.
// probe.py compiles this for the processor at hand, and calls it from several threads.
#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#if defined(__AVX512VNNI__)
using Vector = __m512i;
#else
using Vector = __m256i;
#endif

// Reads `streams` equal parts of the data side by side, since some processors need several.
extern "C" int64_t read_all(const char* data, size_t bytes, int streams, int ahead) {
  Vector sum{};
  const size_t part = bytes / streams / 256 * 256;
  for (size_t at = 0; at < part; at += 256) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = data + stream * part + at;
      if (ahead)
        for (int i = 0; i < 256; i += 64) __builtin_prefetch(line + ahead + i);
      for (size_t i = 0; i < 256; i += sizeof(Vector))
        sum ^= *reinterpret_cast<const Vector*>(line + i);
    }
  }
  return sum[0];
}

// Returns the multiply-adds done. Without VNNI, bytes reach 32-bit sums in three instructions.
extern "C" int64_t multiply_bytes(int64_t rounds) {
  Vector sums[12] = {}, a{}, ones{};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
      asm volatile("" : "+v"(a), "+v"(ones));
#if defined(__AVX512VNNI__)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(ones));
#else
      sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(a, a), ones));
      asm volatile("" : "+v"(sum));
#endif
    }
  }
  return rounds * 12 * sizeof(Vector);
}
