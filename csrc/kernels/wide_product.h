// The product of integer weights and 8-bit inputs, where byte products sum in 32 bits.
#pragma once

template <class Weights, bool MayMix>
struct IntegerProduct {
  using Block = Weights;
  static constexpr int kInputs = Block::kInputs, kParts = kInputs / kGroup;
  static constexpr int kTileRows = kIntegerTileRows;
  // Outliers among the inputs cause most of int8's error, and mixing removes four fifths of their
  // share. int4's error comes from its weights, and mixing raised it.
  static constexpr bool kMixed = MayMix && Block::kBits == 8;
  // Taken off each level where products need signed bytes. Four-bit levels fit as they are.
  static constexpr uint32_t kShift = kSignedProducts && Block::kBits == 8 ? 128 : 0;

  struct PlainInput {
    uint32_t bytes[kInputs / 4];
    uint32_t offset;  // cancels the weights' zero level
    float scale;
  };
  using Input = InputFor<Block, PlainInput>;

  static float prepare(const float* row, int width, Input* inputs) {
    for (int group = 0; group * kInputs < width; ++group) {
      Floats values[kInputs / kLanes], sizes{};
      for (int part = 0; part < kParts; ++part)
        load_group(row, width, group * kParts + part, values + part * kGroupVectors);
      if (kMixed) mix_lanes<kInputs>(values);
      for (Floats value : values) sizes = larger(sizes, magnitude(value));
      Input& input = inputs[group * kTileRows];
      input.scale = larger(1e-30f, largest_lane(sizes)) / 127;
      Words total{};
      for (int i = 0; i < kInputs / kLanes; ++i) {
        const Words levels = to_integers(values[i] * (1 / input.scale));
        store(input.bytes + i * kLanes / 4, __builtin_convertvector(levels, Bytes));
        total += levels;
      }
      input.offset = -sum_of_lanes(total) * (Block::kZero - kShift);
      if constexpr (Block::kCentred) input.sum = int32_t(sum_of_lanes(total)) * input.scale;
    }
    return 1;
  }

  template <int Rows>
  static FORERUN_INLINE void accumulate(const Block& block, const Input* inputs, Floats (*sums)[2],
                                        ReadAhead& ahead) {
    Words totals[Rows][2];
    FORERUN_UNROLL
    for (int row = 0; row < Rows; ++row)
      totals[row][0] = totals[row][1] = splat(inputs[row].offset);
    for (int part = 0; part < kParts; ++part) {
      ahead.step();
      FORERUN_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const int step = part * kSteps + i;
        const Words weights[] = {block.levels(step, 0) ^ kShift * 0x01010101u,
                                 block.levels(step, 1) ^ kShift * 0x01010101u};
        FORERUN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Words bytes = splat(inputs[row].bytes[step]);
          totals[row][0] = add_byte_products(totals[row][0], weights[0], bytes);
          totals[row][1] = add_byte_products(totals[row][1], weights[1], bytes);
        }
      }
    }
    FORERUN_UNROLL
    for (int strip = 0; strip < 2; ++strip) {
      const Floats scale = widen(block.scales[strip]);
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][strip] = multiply_add(to_floats(totals[row][strip]), scale * inputs[row].scale,
                                        sums[row][strip]);
    }
    add_centres<Rows>(block, inputs, sums);
  }
};
