// A span's zero level, or its offset, is the same for all its inputs, so it multiplies just their
// total.
#pragma once

template <class Kind, class Input>
FORERUN_INLINE Words starting_total(const Input& input, int span) {
  if constexpr (Kind::kOffsets)
    return Words{};
  else
    return splat(input.totals[span]);
}

template <class Kind, int Rows, int Strips, class Group, class Input>
FORERUN_INLINE void add_offsets(const Group& group, const Input* inputs, Floats (*sums)[Strips]) {
  if constexpr (Kind::kOffsets) {
    FORERUN_UNROLL
    for (int i = 0; i < Kind::kSpans * Strips; ++i) {
      const int span = i / Strips, strip = i % Strips;
      const Floats offset = group.factor(2 * span + 1, strip);
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][strip] = multiply_add(offset, splat(inputs[row].totals[span]), sums[row][strip]);
    }
  }
}
