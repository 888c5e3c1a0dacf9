// Any processor: the compiler maps 16-byte vectors to what it has.
#pragma once

constexpr int kLanes = 4;
constexpr int kFloatTileRows = 4;
constexpr int kIntegerTileRows = 4, kIntegerPanels = 1;
constexpr int kAttentionTileRows = 1, kAttentionSums = 8;
constexpr bool kSignedProducts = false;

#include "vector.h"

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

FORERUN_INLINE Floats widen(Halves value) {
  const Words bits = __builtin_convertvector(value, Words);
  const Words size = bits & 0x7fffu;
  const Words normal = (size << 13) + (112u << 23);
  const Words subnormal = Words(to_floats(size) * 0x1p-24f);
  const Words finite = size < 0x400u ? subnormal : normal;
  return Floats((size >= 0x7c00u ? normal + (112u << 23) : finite) | (bits & 0x8000u) << 16);
}

FORERUN_INLINE Floats widen(Bytes value) { return __builtin_convertvector(value, Floats); }

// Rounds to the nearest, ties to even.
FORERUN_INLINE Halves narrow(Floats value) {
  const Floats size = magnitude(value);
  const Words bits = Words(size);
  const Words normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  const Words finite = size < 0x1p-14f ? to_integers(size * 0x1p24f) : normal;
  const Words beyond = size == size ? splat(0x7c00u) : splat(0x7e00u);
  return __builtin_convertvector(
      (size < 65520.0f ? finite : beyond) | (Words(value) >> 16 & 0x8000u), Halves);
}

// Adds to each 32-bit lane its four products of an unsigned and a signed byte.
FORERUN_INLINE Words add_byte_products(Words sum, Words unsigned_bytes, Words signed_bytes) {
  using SignedPairs = int16_t __attribute__((vector_size(4 * kLanes)));
  const Pairs weights = Pairs(unsigned_bytes);
  const Words even = Words((weights & 0xff) * Pairs(SignedPairs(Pairs(signed_bytes) << 8) >> 8));
  const Words odd = Words((weights >> 8) * Pairs(SignedPairs(signed_bytes) >> 8));
  return sum + Words((Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) +
                     (Ints(odd) >> 16));
}

// Each byte, which is below 16, becomes that entry of the table.
FORERUN_INLINE Words look_up(const uint8_t* table, Words bytes) {
  Words result{};
  for (int lane = 0; lane < kLanes; ++lane)
    for (int shift = 0; shift < 32; shift += 8)
      result[lane] |= uint32_t{table[bytes[lane] >> shift & 15]} << shift;
  return result;
}
