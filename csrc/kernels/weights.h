// How the float formats store one block: kInputs inputs by two strips of kLanes columns.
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
  static constexpr int kInputs = kGroup, kGroups = 1;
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
  static constexpr int kInputs = kGroup, kGroups = 1;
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
  static constexpr int kInputs = kGroup, kGroups = 1;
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
