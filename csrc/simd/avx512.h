// AVX-512: 32 registers. Byte products sum in 32 bits with VNNI, and in 16 without it.
#pragma once

constexpr int kLanes = 16;
constexpr int kFloatTileRows = 12;
#ifdef FORERUN_AVX512BW
constexpr int kIntegerTileRows = 8;
#else
// Ice Lake loads 1.3 whole vectors in a cycle, too few for two products from a tile of one panel.
constexpr int kIntegerTileRows = 6, kIntegerPanels = 2;
#endif
constexpr int kAttentionTileRows = 8, kAttentionSums = 16;
constexpr bool kSignedProducts = false;

#include "vector.h"

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
}
FORERUN_INLINE Floats widen(Halves value) { return Floats(_mm512_cvtph_ps(__m256i(value))); }
FORERUN_INLINE Floats widen(Bytes value) {
#ifdef FORERUN_EMULATED
  return __builtin_convertvector(value, Floats);
#else
  return to_floats(Words(_mm512_cvtepi8_epi32(__m128i(value))));
#endif
}
FORERUN_INLINE Halves narrow(Floats value) {
#ifdef FORERUN_EMULATED
  const float* lanes = reinterpret_cast<const float*>(&value);
  const __m128i halves[] = {_mm256_cvtps_ph(load<__m256>(lanes), _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(load<__m256>(lanes + 8), _MM_FROUND_TO_NEAREST_INT)};
  return load<Halves>(halves);
#else
  return Halves(_mm512_cvtps_ph(__m512(value), _MM_FROUND_TO_NEAREST_INT));
#endif
}

#ifdef FORERUN_AVX512BW
FORERUN_INLINE Floats square_root(Floats value) { return Floats(_mm512_sqrt_ps(__m512(value))); }

// These are described in avx2.h.
FORERUN_INLINE Pairs byte_products(Words unsigned_bytes, Words signed_bytes) {
  return Pairs(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
FORERUN_INLINE Words pair_products(Pairs a, Words b) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
FORERUN_INLINE Bytes low_bytes(Words value) { return __builtin_convertvector(value, Bytes); }
#else
// Adds to each 32-bit lane its four products of an unsigned and a signed byte.
FORERUN_INLINE Words add_byte_products(Words sum, Words unsigned_bytes, Words signed_bytes) {
#ifdef FORERUN_EMULATED
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
#else
  // Given the intrinsic, GCC reorders a tile's products, and then copies and reloads their
  // operands.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
#endif
}
#endif

// Each byte, which is below 16, becomes that entry of the table.
FORERUN_INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(bytes)));
}
