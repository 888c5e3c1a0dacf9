// The product of long, mixed int8 blocks, where byte products sum in 16 bits (no VNNI).
//
// As in narrow_product.h, each run of inputs has a scale that keeps its sum in a 16-bit lane. Mixed
// values are all of about one size, so a run can be twice as long: its sum is at most the length of
// its weights times that of its inputs (Cauchy-Schwarz), and both lengths are bounded.
#pragma once

template <class Kind>
struct BoundedProduct {
  static constexpr int kInputs = Kind::kInputs, kGroups = kInputs / kGroup;
  static constexpr int kTileRows = kIntegerTileRows, kPanels = 1;
  static constexpr bool kMixed = true, kScalesRows = false;
  // Of a run's 16 levels. Rounding them adds at most 2.
  static constexpr float kWeightLength = 200, kInputLength = 32767 / kWeightLength, kSlack = 2.1f;
  static constexpr float kMaxMultiple = 32000 / kGroups;  // so that a block's sum fits in 31 bits

  struct Input {
    uint32_t bytes[kInputs / 4];
    // For a group's two runs: what cancels the weights' zero level, and their scales.
    uint32_t starts[kGroups], multiples[kGroups];
    float scale;
  };

  // The smallest scale that each column of a block can have, as a float16.
  static Floats least_scale(const Floats* weights) {
    Floats longest{};
    for (int run = 0; run < 2 * kGroups; ++run) {
      const Floats* first = weights + run / 2 * kGroup + run % 2 * 2;
      Floats squares{};
      for (int i = 0; i < kGroup; i += 4)
        squares += first[i] * first[i] + first[i + 1] * first[i + 1];
      longest = larger(longest, squares);
    }
    return widen(Halves(narrow(square_root(longest) / (kWeightLength - kSlack)) + 1));
  }

  static float prepare(const float* row, int width, Input* inputs) {
    // The scale of the longest run, whose values are all 1.
    constexpr float kUnit = 4 / (kInputLength - kSlack) / kMaxMultiple;
    for (int block = 0; block * kInputs < width; ++block) {
      Floats values[kInputs / kLanes], sizes{};
      for (int group = 0; group < kGroups; ++group)
        load_group(row, width, block * kGroups + group, values + group * kGroupVectors);
      mix_lanes<kInputs>(values);
      for (Floats value : values) sizes = larger(sizes, magnitude(value));
      const float size = larger(1e-30f, largest_lane(sizes));
      Input& input = inputs[block * kTileRows];
      input.scale = size * kUnit;
      for (int group = 0; group < kGroups; ++group) {
        Floats* own = values + group * kGroupVectors;
        Floats squares{}, pairs{};
        FORERUN_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
          own[i] *= 1 / size;
          squares = multiply_add(own[i], own[i], squares);
          // Two neighbours' products saturate before they join the run.
          pairs = larger(pairs, larger(magnitude(own[i]), magnitude(own[i] + exchange(own[i], 1))));
        }
        const Floats least =
            larger(square_root(sum_over_run(squares)) * (1 / (kInputLength - kSlack) / kUnit),
                   largest_in_run(pairs) * (1 / 127.0f / kUnit));
        const Floats multiple = rounded(least + 0.501f);  // upwards, and never 0
        const Floats inverse = (1 / kUnit) / multiple;
        Words total{};
        FORERUN_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
          const Words levels = to_integers(own[i] * inverse);
          store(input.bytes + (group * kGroup + i * kLanes) / 4, low_bytes(levels));
          total += levels;
        }
        input.starts[group] = of_both_runs(-sum_over_run(total) * Kind::kZero);
        input.multiples[group] = of_both_runs(to_integers(multiple));
      }
    }
    return 1;
  }

  template <int Rows, class Block>
  static FORERUN_INLINE void accumulate(const Block& block, const Input* inputs, Floats (*sums)[2],
                                        ReadAhead& ahead) {
    Words totals[Rows][2] = {};
    _Pragma("GCC unroll 1") for (int group = 0; group < kGroups; ++group) {
      ahead.step();
      Pairs runs[Rows][2];  // which may wrap around on their way
      FORERUN_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const int step = group * kSteps + i;
        Words weights[] = {block.levels(step, 0), block.levels(step, 1)};
        settle(weights[0]), settle(weights[1]);
        FORERUN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Words bytes = splat(inputs[row].bytes[step]);
          const Pairs start = Pairs(splat(inputs[row].starts[group]));
          FORERUN_UNROLL
          for (int strip = 0; strip < 2; ++strip) {
            Pairs& run = runs[row][strip];
            settle(run = (i ? run : start) + byte_products(weights[strip], bytes));
          }
        }
      }
      FORERUN_UNROLL
      for (int i = 0; i < 2 * Rows; ++i)
        settle(totals[i / 2][i % 2] +=
               pair_products(runs[i / 2][i % 2], splat(inputs[i / 2].multiples[group])));
    }
    FORERUN_UNROLL
    for (int strip = 0; strip < 2; ++strip) {
      const Floats scale = block.factor(0, strip);
      FORERUN_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][strip] = multiply_add(to_floats(totals[row][strip]), scale * inputs[row].scale,
                                        sums[row][strip]);
    }
  }
};
