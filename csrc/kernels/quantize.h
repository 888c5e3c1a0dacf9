// Turns a strip of float weights into levels.
#pragma once

FORERUN_INLINE Floats reciprocal(Floats x) { return x == 0.0f ? x : 1.0f / x; }
FORERUN_INLINE Floats clamp(Floats x, float low, float high) {
  return smaller(larger(x, splat(low)), splat(high));
}

// How to round to a grid, whose levels run from -kLow to kHigh.
template <class Grid>
struct Rounding {
  static constexpr float kLow = 1 << (Grid::kBits - 1), kHigh = kLow - 1;

  static FORERUN_INLINE Floats level(Floats x) { return rounded(clamp(x, -kLow, kHigh)); }
  static FORERUN_INLINE Words code(Floats x) { return to_integers(level(x) + kLow); }
};

template <>
struct Rounding<UnevenGrid> {
  static constexpr float kLow = 32, kHigh = 28;

  // A polynomial that passes each half code about midway between two levels.
  static constexpr float kTerms[] = {2.6095f, 0.4310f, -5.6449f, -0.5173f, 10.9660f, 8.0021f};

  static FORERUN_INLINE Words code(Floats x) {
    x = clamp(x, -kLow, kHigh) * (1 / kLow);
    Floats sum{};
    FORERUN_UNROLL
    for (float term : kTerms) sum = multiply_add(sum, x, splat(term));
    return to_integers(sum);
  }
  static FORERUN_INLINE Floats level(Floats x) {
    return to_floats(UnevenGrid::levels(code(x)) & 0xffu) - float{UnevenGrid::kZero};
  }
};

// The span's largest weight is tried near each end of the grid. Each such scale is refitted by
// weighted least squares, and the closest fit wins. An input that matters far more than its
// neighbours so gets a scale that puts its weight on a level.
template <class Grid, int Span>
Floats best_scale(const Floats* values, Fitting fitting, int first_input) {
  using Round = Rounding<Grid>;
  Floats high{}, low{};
  for (int input = 0; input < Span; ++input)
    high = larger(high, values[input]), low = smaller(low, values[input]);
  const Floats extreme = high > -low ? high : low;
  Floats best = extreme / -Round::kLow, best_fit{};
  if (Grid::kBits == 8 || fitting.is_rough) return best;

  Floats costs[Span];
  for (int input = 0; input < Span; ++input) {
    const Floats size = magnitude(values[input] * reciprocal(extreme));
    costs[input] =
        fitting.importance ? fitting.importance[first_input + input] * (size + 0.5f) : size;
  }
  constexpr float kStep = (Round::kLow + Round::kHigh) / ((1 << Grid::kBits) - 1);
  constexpr float kMore[] = {-1, -0.6f, -0.3f, 0, 0.3f, 0.6f, 1};  // a finer search gains nothing
  for (int attempt = 0; attempt < 2 * int(sizeof kMore / sizeof(float)); ++attempt) {
    const float more = kStep * kMore[attempt / 2];
    const Floats inverse =
        reciprocal(extreme) * (attempt % 2 ? Round::kHigh + more : -Round::kLow - more);
    Floats cross{}, square{};
    for (int input = 0; input < Span; ++input) {
      const Floats level = Round::level(values[input] * inverse), weighted = level * costs[input];
      cross = multiply_add(weighted, values[input], cross);
      square = multiply_add(weighted, level, square);
    }
    const Floats scale = cross * reciprocal(square), fit = scale * cross;
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return best;
}

// No scale is smaller than `least`. Any offsets only centre the grid.
template <class Block>
void quantize(const Floats* values, int groups, Fitting fitting, int first_input, Floats least,
              StripLevels& out) {
  using Kind = typename Block::Kind;
  using Grid = typename Block::Grid;
  constexpr float kMiddle = Rounding<Grid>::kLow;
  const int spans = groups * Kind::kSpans;
  Floats scales[kUnitInputs / 16], largest{};
  for (int span = 0; span < spans; ++span) {
    scales[span] = best_scale<Grid, Kind::kSpan>(values + span * Kind::kSpan, fitting,
                                                 first_input + span * Kind::kSpan);
    scales[span] = magnitude(scales[span]) >= least ? scales[span]
                   : scales[span] < 0               ? -least
                                                    : least;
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
