// The product of float weights and float inputs.
//
// Each *_product.h gives the same members: `Input`, one group of one row; `prepare`, which fills a
// row's inputs and returns a factor for its results; and `accumulate`, which takes a tile of rows
// through one group while each weight is in a register, and reads ahead once for each group.
#pragma once

FORERUN_INLINE void load_group(const float* row, int width, int group, Floats* values) {
  FORERUN_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    const int start = group * kGroup + i * kLanes;
    values[i] = start < width ? load_some(row + start, width - start) : Floats{};
  }
}

struct FloatProduct {
  static constexpr int kInputs = kGroup;
  static constexpr int kTileRows = kFloatTileRows, kPanels = 1;
  static constexpr bool kMixed = false, kScalesRows = false;

  struct Input {
    float values[kGroup];
  };

  static float prepare(const float* row, int width, Input* inputs) {
    for (int group = 0; group * kGroup < width; ++group) {
      Floats values[kGroupVectors];
      load_group(row, width, group, values);
      __builtin_memcpy(inputs[group * kTileRows].values, values, sizeof values);
    }
    return 1;
  }

  template <int Rows, class Block>
  static FORERUN_INLINE void accumulate(const Block& block, const Input* inputs, Floats (*sums)[2],
                                        ReadAhead& ahead) {
    ahead.step();
    _Pragma("GCC unroll 4") for (int input = 0; input < kGroup; ++input) {
      const Floats weights[] = {block.get(input, 0), block.get(input, 1)};
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats value = splat(inputs[row].values[input]);
        sums[row][0] = multiply_add(weights[0], value, sums[row][0]);
        sums[row][1] = multiply_add(weights[1], value, sums[row][1]);
      }
    }
  }
};
