// Armv8.2 with the dot product: 32 registers, and products of signed bytes that sum in 32 bits.
#pragma once

constexpr int kLanes = 4;
constexpr int kFloatTileRows = 12;
constexpr int kIntegerTileRows = 6, kIntegerPanels = 1;
constexpr int kAttentionTileRows = 2, kAttentionSums = 16;
constexpr bool kSignedProducts = true;

#include "vector.h"

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
FORERUN_INLINE Floats widen(Halves value) { return Floats(vcvt_f32_f16(float16x4_t(value))); }
FORERUN_INLINE Floats widen(Bytes value) {
  const int16x8_t pairs = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(int32_t(value))));
  return Floats(vcvtq_f32_s32(vmovl_s16(vget_low_s16(pairs))));
}
FORERUN_INLINE Halves narrow(Floats value) { return Halves(vcvt_f16_f32(float32x4_t(value))); }

// Adds to each 32-bit lane its four products of two signed bytes.
FORERUN_INLINE Words add_byte_products(Words sum, Words a, Words b) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

// Each byte, which is below 16, becomes that entry of the table.
FORERUN_INLINE Words look_up(const uint8_t* table, Words bytes) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
}
