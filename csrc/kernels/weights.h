// How each format stores one block: kInputs inputs by two strips of kLanes columns.
//
// `put` and `get` take a strip as one vector for each input.
#pragma once

constexpr int kGroupVectors = kGroup / kLanes;
constexpr int kSteps = kGroup / 4;  // a 32-bit lane holds four inputs' bytes

// Where a column of the matrix lies in its panel.
struct Column {
  explicit Column(int column) : strip(column / kLanes % 2), lane(column % kLanes) {}
  int strip, lane;
};

template <class Vector, int Count>
void copy_lanes(Vector (&target)[Count][2], Column to, const Vector (&source)[Count][2],
                Column from) {
  for (int i = 0; i < Count; ++i) target[i][to.strip][to.lane] = source[i][from.strip][from.lane];
}

struct F32Block {
  static constexpr int kInputs = kGroup;
  Floats weights[kGroup][2];

  FORERUN_INLINE Floats get(int input, int strip) const { return weights[input][strip]; }
  void put(const Floats* values, int strip) {
    for (int input = 0; input < kGroup; ++input) weights[input][strip] = values[input];
  }
  void copy(Column to, const F32Block& source, Column from) {
    copy_lanes(weights, to, source.weights, from);
  }
};

struct F16Block {
  static constexpr int kInputs = kGroup;
  Halves weights[kGroup][2];

  FORERUN_INLINE Floats get(int input, int strip) const { return widen(weights[input][strip]); }
  void put(const Floats* values, int strip) {
    for (int input = 0; input < kGroup; ++input) weights[input][strip] = narrow(values[input]);
  }
  void copy(Column to, const F16Block& source, Column from) {
    copy_lanes(weights, to, source.weights, from);
  }
};

// The strips share each lane, so that one shift or one mask widens a weight.
struct Bf16Block {
  static constexpr int kInputs = kGroup;
  Words weights[kGroup];

  FORERUN_INLINE Floats get(int input, int strip) const {
    return Floats(strip ? weights[input] & 0xffff0000u : weights[input] << 16);
  }
  void put(const Floats* values, int strip) {
    for (int input = 0; input < kGroup; ++input) {
      const Words bits = Words(values[input]), old = weights[input];
      weights[input] = strip ? (old & 0xffffu) | bits : (old & 0xffff0000u) | bits >> 16;
    }
  }
  void copy(Column to, const Bf16Block& source, Column from) {
    for (int input = 0; input < kGroup; ++input) {
      const uint32_t bits = source.weights[input][from.lane] >> (16 * from.strip) & 0xffffu;
      const uint32_t other = weights[input][to.lane] & (to.strip ? 0xffffu : 0xffff0000u);
      weights[input][to.lane] = other | bits << (16 * to.strip);
    }
  }
};

// Weights as `(level - kZero) * scale`, with unsigned levels, as the byte products want them.
template <int Bits, int Inputs = kGroup>
struct IntegerBlock {
  static constexpr int kInputs = Inputs;
  static constexpr int kBits = Bits;
  static constexpr int kZero = 1 << (Bits - 1);
  static constexpr int kTop = 2 * kZero - 1;  // of its levels
  static constexpr bool kCentred = false;

  Words packed[Inputs / 4 * Bits / 8][2];
  Halves scales[2];

  FORERUN_INLINE Words levels(int step, int strip) const {
    if constexpr (Bits == 8) return packed[step][strip];
    return (step % 2 ? packed[step / 2][strip] >> 4 : packed[step / 2][strip]) & 0x0f0f0f0fu;
  }

  Floats get(int input, int strip) const {
    const Floats level = to_floats(levels(input / 4, strip) >> (input % 4 * 8) & 0xffu);
    return (level - float{kZero}) * widen(scales[strip]);
  }

  void put(const Floats* values, int strip) {
    const Floats scale = widen(narrow(best_scale(values))), inverse = reciprocal(scale);
    Words levels[Inputs / 4];
    for (int step = 0; step < Inputs / 4; ++step) {
      Words word{};
      FORERUN_UNROLL
      for (int i = 0; i < 4; ++i)
        word |= (to_integers(clamp(values[4 * step + i] * inverse)) + kZero) << 8 * i;
      levels[step] = word;
    }
    put_levels(levels, scale, Floats{}, strip);
  }

  void put_levels(const Words* levels, Floats scale, Floats, int strip) {
    scales[strip] = narrow(scale);
    for (int i = 0; i < Inputs / 4 * Bits / 8; ++i)
      packed[i][strip] = Bits == 8 ? levels[i] : levels[2 * i] | levels[2 * i + 1] << 4;
  }

  void copy(Column to, const IntegerBlock& source, Column from) {
    copy_lanes(packed, to, source.packed, from);
    scales[to.strip][to.lane] = source.scales[from.strip][from.lane];
  }

 private:
  static FORERUN_INLINE Floats reciprocal(Floats x) { return x == 0.0f ? x : 1.0f / x; }
  static FORERUN_INLINE Floats clamp(Floats x) {
    return smaller(larger(x, splat(float{-kZero})), splat(float{kZero - 1}));
  }

  // The weight of largest size goes near the lowest level, which has no positive twin. A few
  // scales around that one are each refitted by least squares, and the closest fit wins.
  static Floats best_scale(const Floats* values) {
    Floats high{}, low{};
    for (int input = 0; input < Inputs; ++input)
      high = larger(high, values[input]), low = smaller(low, values[input]);
    const Floats extreme = high > -low ? high : low;
    Floats best = extreme / float{-kZero};
    if constexpr (Bits == 8) return best;
    Floats best_fit{};
    constexpr float kReaches[] = {7.0f, 7.4f, 7.7f, 8.0f, 8.3f, 8.6f, 9.0f};
    for (float reach : kReaches) {
      const Floats inverse = reciprocal(extreme) * -reach;
      Floats cross{}, square{};
      for (int input = 0; input < Inputs; ++input) {
        const Floats level = rounded(clamp(values[input] * inverse));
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
};

// Four-bit weights as `(level - kZero) * scale + centre`, which holds Q4_K's scale and minimum.
struct CentredBlock : IntegerBlock<4> {
  static constexpr bool kCentred = true;

  Halves centres[2];

  Floats get(int input, int strip) const {
    return IntegerBlock::get(input, strip) + widen(centres[strip]);
  }
  void put_levels(const Words* levels, Floats scale, Floats centre, int strip) {
    IntegerBlock::put_levels(levels, scale, centre, strip);
    centres[strip] = narrow(centre);
  }
  void copy(Column to, const CentredBlock& source, Column from) {
    IntegerBlock::copy(to, source, from);
    centres[to.strip][to.lane] = source.centres[from.strip][from.lane];
  }
};

// Four-bit floats. A table turns each code into a level, in halves.
struct Mxfp4Block : IntegerBlock<4> {
  static constexpr int kZero = 12, kTop = 24;

  FORERUN_INLINE Words levels(int step, int strip) const {
    alignas(16) static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                        12, 11, 10, 9,  8,  6,  4,  0};
    return look_up(kLevels, IntegerBlock::levels(step, strip));
  }
  Floats get(int input, int strip) const {
    const Floats level = to_floats(levels(input / 4, strip) >> (input % 4 * 8) & 0xffu);
    return (level - float{kZero}) * widen(scales[strip]);
  }
};
