// AVX2 with FMA and F16C: 16 registers, and byte products that sum in 16 bits.
#pragma once

constexpr int kLanes = 8;
constexpr int kFloatTileRows = 6;
constexpr int kIntegerTileRows = 4;
constexpr int kAttentionTileRows = 5, kAttentionSums = 12;

#include "vector.h"

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
FORERUN_INLINE Floats square_root(Floats value) { return _mm256_sqrt_ps(value); }
FORERUN_INLINE Floats widen(Halves value) { return _mm256_cvtph_ps(__m128i(value)); }
FORERUN_INLINE Floats widen(Bytes value) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(value))));
}
FORERUN_INLINE Halves narrow(Floats value) {
  return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// Each 16-bit lane: the sum of two products of an unsigned and a signed byte.
FORERUN_INLINE Pairs byte_products(Words unsigned_bytes, Words signed_bytes) {
  return Pairs(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

// Each 32-bit lane: the sum of two products of signed 16-bit integers.
FORERUN_INLINE Words pair_products(Pairs a, Words b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// The lanes must already be in the range of a signed byte.
FORERUN_INLINE Bytes low_bytes(Words value) {
  const __m128i pairs = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)),
                                        _mm256_extracti128_si256(__m256i(value), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(pairs, pairs)));
}

// Each byte, which is below 16, becomes that entry of the table.
FORERUN_INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}
