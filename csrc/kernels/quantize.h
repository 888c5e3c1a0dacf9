// Turns a strip of float weights into levels.
#pragma once

FORERUN_INLINE Floats reciprocal(Floats x) { return x == 0.0f ? x : 1.0f / x; }
FORERUN_INLINE Floats clamp(Floats x, float low, float high) {
  return smaller(larger(x, splat(low)), splat(high));
}

// How to round to a grid. `kReaches` are the sizes, in levels, that a span's largest weight may
// take. It goes on the negative side, which is the longer.
template <class Grid>
struct Rounding {
  static constexpr float kMiddle = 1 << (Grid::kBits - 1);
  static constexpr float kReaches[] = {kMiddle - 1,    kMiddle - 0.6f, kMiddle - 0.3f, kMiddle,
                                       kMiddle + 0.3f, kMiddle + 0.6f, kMiddle + 1};

  static FORERUN_INLINE Floats level(Floats x) { return rounded(clamp(x, -kMiddle, kMiddle - 1)); }
  static FORERUN_INLINE Words code(Floats x) { return to_integers(level(x) + kMiddle); }
};

template <>
struct Rounding<Iq4Grid> {
  static constexpr float kReaches[] = {113, 120, 127, 134, 141, -106, -113, -120, -127};

  // A polynomial that passes each half code about midway between two levels.
  static constexpr float kTerms[] = {2.4056f, 0.0167f, -5.3659f, -0.0951f, 10.8480f, 7.8891f};

  static FORERUN_INLINE Words code(Floats x) {
    x = clamp(x, -127, 113) * (1.0f / 128);
    Floats sum{};
    FORERUN_UNROLL
    for (float term : kTerms) sum = multiply_add(sum, x, splat(term));
    return to_integers(sum);
  }
  static FORERUN_INLINE Floats level(Floats x) {
    return to_floats(Iq4Grid::levels(code(x)) & 0xffu) - float{Iq4Grid::kZero};
  }
};

// A few scales are each refitted by least squares, and the closest fit wins.
template <class Grid, int Span>
Floats best_scale(const Floats* values) {
  Floats high{}, low{};
  for (int input = 0; input < Span; ++input)
    high = larger(high, values[input]), low = smaller(low, values[input]);
  const Floats extreme = high > -low ? high : low;
  Floats best = extreme / float{-(1 << (Grid::kBits - 1))}, best_fit{};
  if constexpr (Grid::kBits == 8) return best;
  for (float reach : Rounding<Grid>::kReaches) {
    const Floats inverse = reciprocal(extreme) * -reach;
    Floats cross{}, square{};
    for (int input = 0; input < Span; ++input) {
      const Floats level = Rounding<Grid>::level(values[input] * inverse);
      const Floats weighted = level * magnitude(values[input]);
      cross = multiply_add(weighted, values[input], cross);
      square = multiply_add(weighted, level, square);
    }
    const Floats scale = cross * reciprocal(square), fit = scale * cross;
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return best;
}

// Any offsets only centre the grid.
template <class Block>
void quantize(const Floats* values, int groups, StripLevels& out) {
  using Kind = typename Block::Kind;
  using Grid = typename Block::Grid;
  constexpr float kMiddle = 1 << (Grid::kBits - 1);
  const int spans = groups * Kind::kSpans;
  Floats scales[kUnitInputs / 16], largest{};
  for (int span = 0; span < spans; ++span) {
    scales[span] = best_scale<Grid, Kind::kSpan>(values + span * Kind::kSpan);
    largest = larger(largest, magnitude(scales[span]));
  }
  // Upwards, since a small unit is subnormal.
  const Floats unit = widen(Halves(narrow(largest * (1.0f / 127)) + 1));
  out.units[0] = unit, out.units[1] = unit * -kMiddle;
  for (int span = 0; span < spans; ++span) {
    Floats* factors = out.factors + span * Kind::kSpanFactors;
    constexpr bool kUnits = Block::kGroups > 1;
    factors[0] = kUnits ? rounded(scales[span] / unit) : widen(narrow(scales[span]));
    if (Kind::kOffsets) factors[1] = kUnits ? factors[0] : factors[0] * -kMiddle;
    const Floats inverse = reciprocal(kUnits ? factors[0] * unit : factors[0]);
    for (int step = span * Kind::kSpan / 4; step < (span + 1) * Kind::kSpan / 4; ++step) {
      Words word{};
      FORERUN_UNROLL
      for (int i = 0; i < 4; ++i)
        word |= Rounding<Grid>::code(values[4 * step + i] * inverse) << 8 * i;
      out.codes[step] = word;
    }
  }
}
