// The product of integer weights and 8-bit inputs, where byte products sum in 16 bits (no VNNI).
//
// Widening each product would take a second multiply. Instead the inputs that meet in one 16-bit
// lane, a "run", get a scale of their own, chosen so that no weights can overflow the lane. That
// scale is an integer multiple of the row's, and the multiply that widens the run applies it for
// free. An int8 run is 8 inputs, so an outlier coarsens 7 neighbours rather than 31, and the error
// is below that of plain 8-bit groups.
#pragma once

// Bit 1 of a lane's number tells which of two runs its input is in.
template <class Vector, class Join>
FORERUN_INLINE Vector over_run(Vector value, Join join) {
  FORERUN_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2)
    if (distance != 2) value = join(value, exchange(value, distance));
  return value;
}

template <class Vector>
FORERUN_INLINE Vector sum_over_run(Vector value) {
  return over_run(value, [](Vector a, Vector b) { return a + b; });
}

FORERUN_INLINE Floats largest_in_run(Floats value) {
  return over_run(value, [](Floats a, Floats b) { return larger(a, b); });
}

FORERUN_INLINE uint32_t of_both_runs(Words value) { return (value[0] & 0xffffu) | value[2] << 16; }

template <class Kind>
struct IntegerProduct {
  static constexpr int kInputs = kGroup;
  static constexpr int kTileRows = kIntegerTileRows, kPanels = 1;
  static constexpr bool kMixed = false, kScalesRows = true;
  // A part of a group is two runs: the low and the high 16 bits of each lane.
  static constexpr int kParts = Kind::kTop > 63 || Kind::kSpans > 1 ? 2 : 1;
  static constexpr int kSpanParts = kParts / Kind::kSpans;
  static constexpr int kPartSteps = kSteps / kParts;
  static constexpr int kPartVectors = kGroupVectors / kParts;
  static constexpr float kMaxMultiple = 16000;  // four runs of 2^15 times this fit in 31 bits

  struct Input {
    uint32_t bytes[kSteps];
    uint32_t multiples[kParts];
    // What each span's offset multiplies, or else what cancels the weights' zero level.
    std::conditional_t<Kind::kOffsets, float, uint32_t> totals[Kind::kSpans];
  };

  // The smallest scale that each input's run can have.
  static FORERUN_INLINE Floats least_scale(const Floats* part) {
    // What a run's inputs of either sign may sum to, less what rounding can add.
    constexpr int kRun = kGroup / kParts / 2, kRoom = 32767 / Kind::kTop - kRun / 2;
    Floats least{};
    if constexpr (kRoom < kRun * 127) {
      const auto run_sum = [part](float sign) {
        Floats sum{};
        for (int i = 0; i < kPartVectors; ++i) sum += larger(part[i] * sign, Floats{});
        return sum_over_run(sum);
      };
      least = larger(run_sum(1), run_sum(-1)) * (1.0f / kRoom);
    }
    if constexpr (kRoom > 127) {
      Floats size{};
      for (int i = 0; i < kPartVectors; ++i) size = larger(size, magnitude(part[i]));
      least = larger(least, largest_in_run(size) * (1.0f / 127));
    }
    return least;
  }

  static float prepare(const float* row, int width, Input* inputs) {
    Floats values[kGroupVectors], largest = splat(1e-30f);
    for (int group = 0; group * kGroup < width; ++group) {
      load_group(row, width, group, values);
      for (int part = 0; part < kParts; ++part)
        largest = larger(least_scale(values + part * kPartVectors), largest);
    }
    const float row_scale = largest_lane(largest) / kMaxMultiple;
    for (int group = 0; group * kGroup < width; ++group) {
      load_group(row, width, group, values);
      Input& input = inputs[group * kTileRows];
      Words total{};
      FORERUN_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Floats least = least_scale(values + part * kPartVectors) * (1 / row_scale);
        const Floats multiple = rounded(least + 0.501f);  // upwards, and never 0
        const Floats inverse = 1.0f / (multiple * row_scale);
        const Words multiples = to_integers(multiple);
        input.multiples[part] = of_both_runs(multiples);
        FORERUN_UNROLL
        for (int i = part * kPartVectors; i < (part + 1) * kPartVectors; ++i) {
          const Words levels = to_integers(values[i] * inverse);
          store(input.bytes + i * kLanes / 4, low_bytes(levels));
          total += pair_products(Pairs(levels), multiples);
        }
        if ((part + 1) % kSpanParts) continue;
        if constexpr (Kind::kOffsets)
          input.totals[part / kSpanParts] = int32_t(sum_of_lanes(total));
        else
          input.totals[part / kSpanParts] = -sum_of_lanes(total) * Kind::kZero;
        total = Words{};
      }
    }
    return row_scale;
  }

  template <int Rows, class Group>
  static FORERUN_INLINE void accumulate(const Group& group, const Input* inputs, Floats (*sums)[2],
                                        ReadAhead& ahead) {
    ahead.step();
    Words totals[Rows][2];
    FORERUN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Pairs runs[Rows][2];
      FORERUN_UNROLL
      for (int i = 0; i < kPartSteps; ++i) {
        const int step = part * kPartSteps + i;
        const Words weights[] = {group.levels(step, 0), group.levels(step, 1)};
        FORERUN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Words bytes = splat(inputs[row].bytes[step]);
          FORERUN_UNROLL
          for (int strip = 0; strip < 2; ++strip) {
            const Pairs products = byte_products(weights[strip], bytes);
            runs[row][strip] = i ? runs[row][strip] + products : products;
            settle(runs[row][strip]);
          }
        }
      }
      const int span = part / kSpanParts, factor = span * Kind::kSpanFactors;
      const Floats scales[] = {group.factor(factor, 0), group.factor(factor, 1)};
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        FORERUN_UNROLL
        for (int strip = 0; strip < 2; ++strip) {
          Words& total = totals[row][strip];
          total = (part % kSpanParts ? total : starting_total<Kind>(inputs[row], span)) +
                  pair_products(runs[row][strip], splat(inputs[row].multiples[part]));
          settle(total);
          if ((part + 1) % kSpanParts == 0)
            sums[row][strip] = multiply_add(to_floats(total), scales[strip], sums[row][strip]);
        }
      }
    }
    add_offsets<Kind, Rows>(group, inputs, sums);
  }
};
