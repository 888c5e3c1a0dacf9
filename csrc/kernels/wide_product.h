// The product of integer weights and 8-bit inputs, where byte products sum in 32 bits.
#pragma once

template <class Kind, bool Mixed = false>
struct IntegerProduct {
  static constexpr int kInputs = Kind::kInputs, kParts = kInputs / kGroup;
  static constexpr int kPanels = kIntegerPanels;
  // Short groups are scaled so often that their sums need registers too.
  static constexpr int kTileRows = kIntegerTileRows / (kParts > 1 ? 1 : kPanels);
  // Outliers among the inputs cause most of int8's error, and mixing removes four fifths of their
  // share.
  static constexpr bool kMixed = Mixed, kScalesRows = false;
  // Taken off each level where products need signed bytes. Smaller levels fit as they are.
  static constexpr uint32_t kShift = kSignedProducts && Kind::kTop > 127 ? 128 : 0;
  // `int4`'s own layouts, fit4 and fit6, give up half a bit of their inputs for scales that are
  // powers of two. A total then grows in the low bits of the float `kRounder * scale`, which scales
  // it with no multiply.
  static constexpr bool kPowerOfTwo = Kind::kTop == 63 && Kind::kSpans == 1;
  static_assert(!kPowerOfTwo || (!Kind::kOffsets && kInputs * Kind::kTop * 127 < 1 << 22));

  struct Input {
    uint32_t bytes[kInputs / 4];
    // What each span's offset multiplies, or else what cancels the weights' zero level.
    std::conditional_t<Kind::kOffsets, float, uint32_t> totals[Kind::kSpans];
    float scale;  // times kRounder, if it is a power of two
  };

  static FORERUN_INLINE float next_power_of_two(float value) {
    const float doubled = value * 0x1.fffffep0f;
    return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, doubled) & 0x7f800000u);
  }

  static float prepare(const float* row, int width, Input* inputs) {
    for (int group = 0; group * kInputs < width; ++group) {
      Floats values[kInputs / kLanes], sizes{};
      for (int part = 0; part < kParts; ++part)
        load_group(row, width, group * kParts + part, values + part * kGroupVectors);
      if (kMixed) mix_lanes<kInputs>(values);
      for (Floats value : values) sizes = larger(sizes, magnitude(value));
      Input& input = inputs[group * kTileRows];
      const float least = larger(1e-30f, largest_lane(sizes)) / 127;
      const float scale = kPowerOfTwo ? next_power_of_two(least) : least;
      input.scale = kPowerOfTwo ? scale * kRounder : scale;
      const uint32_t origin = kPowerOfTwo ? __builtin_bit_cast(uint32_t, input.scale) : 0;
      constexpr int kVectors = Kind::kSpan / kLanes;
      for (int span = 0; span < Kind::kSpans; ++span) {
        Words total{};
        for (int i = span * kVectors; i < (span + 1) * kVectors; ++i) {
          const Words levels = to_integers(values[i] * (1 / scale));
          store(input.bytes + i * kLanes / 4, __builtin_convertvector(levels, Bytes));
          total += levels;
        }
        if constexpr (Kind::kOffsets)
          input.totals[span] = int32_t(sum_of_lanes(total)) * scale;
        else
          input.totals[span] = origin - sum_of_lanes(total) * (Kind::kZero - kShift);
      }
    }
    return 1;
  }

  template <int Rows, int Strips, class Group>
  static FORERUN_INLINE void accumulate(const Group& group, const Input* inputs,
                                        Floats (*sums)[Strips], ReadAhead& ahead) {
    constexpr int kRun = Kind::kSpan < kGroup ? Kind::kSpan / 4 : kSteps;  // unrolled steps
    FORERUN_UNROLL
    for (int span = 0; span < Kind::kSpans; ++span) {
      Words totals[Rows][Strips];
      FORERUN_UNROLL
      for (int i = 0; i < Rows * Strips; ++i)
        totals[i / Strips][i % Strips] = starting_total<Kind>(inputs[i / Strips], span);
      for (int part = 0; part < kParts; ++part) {
        if (!span) ahead.step<Strips / 2>();
        FORERUN_UNROLL
        for (int i = 0; i < kRun; ++i) {
          const int step = (span + part) * kRun + i;
          Words weights[Strips];
          FORERUN_UNROLL
          for (int strip = 0; strip < Strips; ++strip)
            settle(weights[strip] = group.levels(step, strip) ^ kShift * kEachByte);
          FORERUN_UNROLL
          for (int row = 0; row < Rows; ++row) {
            const Words bytes = splat(inputs[row].bytes[step]);
            FORERUN_UNROLL
            for (int strip = 0; strip < Strips; ++strip)
              totals[row][strip] = add_byte_products(totals[row][strip], weights[strip], bytes);
          }
        }
      }
      FORERUN_UNROLL
      for (int strip = 0; strip < Strips; ++strip) {
        Floats scale = group.factor(span * Kind::kSpanFactors, strip);
        settle(scale);
        FORERUN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Words total = totals[row][strip];
          Floats& sum = sums[row][strip];
          sum = kPowerOfTwo ? multiply_add(Floats(total) - inputs[row].scale, scale, sum)
                            : multiply_add(to_floats(total), scale * inputs[row].scale, sum);
        }
      }
    }
    add_offsets<Kind, Rows>(group, inputs, sums);
  }
};
