// How the integer formats store their blocks: weight = (level - kZero) * scale + offset. Levels
// are unsigned, as the byte products want them. backends/levels.py lists the same layouts.
//
// A product reads a group of inputs through `levels(step, strip)` and `factor(index, strip)`. The
// factors are each span's scale, followed by its offset if it has one.
#pragma once

constexpr uint32_t kEachByte = 0x01010101u;
constexpr int kBlockGroups = kUnitInputs / kGroup;

// A grid turns codes into levels.
template <int Bits, int Zero = 1 << (Bits - 1)>
struct EvenGrid {
  static constexpr int kBits = Bits, kZero = Zero, kTop = (1 << Bits) - 1;
  static FORERUN_INLINE Words levels(Words codes) { return codes; }
};

// Four-bit floats, in halves.
struct Mxfp4Grid {
  static constexpr int kBits = 4, kZero = 12, kTop = 24;
  static FORERUN_INLINE Words levels(Words codes) {
    alignas(16) static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                        12, 11, 10, 9,  8,  6,  4,  0};
    return look_up(kLevels, codes);
  }
};

// Closer near zero, where most weights lie.
struct Iq4Grid {
  static constexpr int kBits = 4, kZero = 128, kTop = 255;
  static FORERUN_INLINE Words levels(Words codes) {
    alignas(16) static constexpr uint8_t kLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                        129, 141, 153, 166, 181, 197, 217, 241};
    return look_up(kLevels, codes);
  }
};

// The same shape in six bits, which are few enough for one run of the narrow product.
struct UnevenGrid {
  static constexpr int kBits = 4, kZero = 32, kTop = 63;
  static FORERUN_INLINE Words levels(Words codes) {
    alignas(16) static constexpr uint8_t kLevels[16] = {0,  6,  11, 16, 20, 23, 26, 29,
                                                        32, 35, 38, 41, 45, 49, 54, 60};
    return look_up(kLevels, codes);
  }
};

// All that a product depends on. Layouts of one kind share their kernels for many rows.
template <int Top, int Zero, int Inputs, int Span, bool Offsets>
struct GroupKind {
  static constexpr int kTop = Top, kZero = Zero, kInputs = Inputs, kSpan = Span;
  static constexpr bool kOffsets = Offsets;
  static constexpr int kSpans = Inputs / Span, kSpanFactors = Offsets ? 2 : 1;
  static constexpr int kFactors = kSpans * kSpanFactors;
  static_assert(!Offsets || Zero == 0, "an offset takes the zero level's place");
};

// A group's codes. The first steps have a word each, and the rest fill those words' spare bits.
template <int Bits, int Inputs = kGroup>
struct Codes {
  static constexpr int kWords = Inputs / 4 * Bits / 8, kSpare = 8 - Bits;
  static constexpr uint32_t kMask = (1 << Bits) - 1;

  Words words[kWords][2];

  FORERUN_INLINE Words get(int step, int strip) const {
    if (step < kWords) return words[step][strip] & kMask * kEachByte;
    Words codes{};
    FORERUN_UNROLL
    for (int word = 0; word < kWords; ++word)
      if (const uint32_t mask = share(step, word))
        codes |= words[word][strip] >> shift(step, word) & mask;
    return codes;
  }

  void put(const Words* codes, int strip) {
    FORERUN_UNROLL
    for (int word = 0; word < kWords; ++word) {
      Words packed = codes[word] & kMask * kEachByte;
      FORERUN_UNROLL
      for (int step = kWords; step < Inputs / 4; ++step)
        if (const uint32_t mask = share(step, word))
          packed |= (codes[step] & mask) << shift(step, word);
      words[word][strip] = packed;
    }
  }

 private:
  // The bits of a late step's codes that a word holds, and how far up it holds them.
  static FORERUN_INLINE constexpr uint32_t share(int step, int word) {
    return (((1u << kSpare) - 1) << word * kSpare >> (step - kWords) * Bits & kMask) * kEachByte;
  }
  static FORERUN_INLINE constexpr int shift(int step, int word) {
    return (step - kWords + 1) * Bits - word * kSpare;
  }
};

// One strip of up to kUnitInputs inputs, on its way into blocks.
struct StripLevels {
  Words codes[kUnitInputs / 4];
  Floats factors[kUnitInputs / 16 * 2];
  Floats units[2];
};

// One group, with factors in float16.
template <class Levels, bool Offsets = false, int Inputs = kGroup>
struct PlainBlock {
  using Grid = Levels;
  using Kind = GroupKind<Grid::kTop, Grid::kZero, Inputs, Inputs, Offsets>;
  static constexpr int kInputs = Inputs, kGroups = 1;

  Codes<Grid::kBits, Inputs> codes;
  Halves factors[Kind::kFactors][2];

  FORERUN_INLINE Words levels(int step, int strip) const {
    return Grid::levels(codes.get(step, strip));
  }
  FORERUN_INLINE Floats factor(int index, int strip) const { return widen(factors[index][strip]); }

  void put(const StripLevels& from, int group, int strip) {
    codes.put(from.codes + group * Inputs / 4, strip);
    for (int i = 0; i < Kind::kFactors; ++i)
      factors[i][strip] = narrow(from.factors[group * Kind::kFactors + i]);
  }
  void copy(Column to, const PlainBlock& source, Column from) {
    copy_lanes(codes.words, to, source.codes.words, from);
    copy_lanes(factors, to, source.factors, from);
  }
};

// Eight groups, whose factors are bytes that multiply units in float16. A panel's last block ends
// with its last group.
template <class Levels, bool Offsets = false, int Span = kGroup>
struct SuperBlock {
  using Grid = Levels;
  using Kind = GroupKind<Grid::kTop, Grid::kZero, kGroup, Span, Offsets>;
  static constexpr int kInputs = kGroup, kGroups = kBlockGroups;

  Halves units[Kind::kSpanFactors][2];
  Bytes multiples[kGroups][Kind::kFactors][2];
  Codes<Grid::kBits> codes[kGroups];

  struct Group {
    const SuperBlock& block;
    int group;

    FORERUN_INLINE Words levels(int step, int strip) const {
      return Grid::levels(block.codes[group].get(step, strip));
    }
    FORERUN_INLINE Floats factor(int index, int strip) const {
      return widen(block.multiples[group][index][strip]) *
             widen(block.units[index % Kind::kSpanFactors][strip]);
    }
  };

  void put(const StripLevels& from, int group, int strip) {
    for (int i = 0; i < Kind::kSpanFactors; ++i) units[i][strip] = narrow(from.units[i]);
    codes[group].put(from.codes + group * kSteps, strip);
    for (int i = 0; i < Kind::kFactors; ++i)
      multiples[group][i][strip] =
          __builtin_convertvector(to_integers(from.factors[group * Kind::kFactors + i]), Bytes);
  }
  void copy(int group, Column to, const SuperBlock& source, Column from) {
    copy_lanes(units, to, source.units, from);
    copy_lanes(multiples[group], to, source.multiples[group], from);
    copy_lanes(codes[group].words, to, source.codes[group].words, from);
  }
};

// A group as a product reads it, for the tiles of rows after the first.
template <class Kind>
struct UnpackedBlock {
  static constexpr int kGroups = 1;

  Words steps[kSteps][2];
  Floats factors[Kind::kFactors][2];

  FORERUN_INLINE Words levels(int step, int strip) const { return steps[step][strip]; }
  FORERUN_INLINE Floats factor(int index, int strip) const { return factors[index][strip]; }
};

// Writes one as it is read. A product has no other stores, so these cost next to nothing.
template <class Group, class Kind>
struct Unpacking {
  const Group& group;
  UnpackedBlock<Kind>& to;

  FORERUN_INLINE Words levels(int step, int strip) const {
    return to.steps[step][strip] = group.levels(step, strip);
  }
  FORERUN_INLINE Floats factor(int index, int strip) const {
    return to.factors[index][strip] = group.factor(index, strip);
  }
};

template <class Block>
concept HasLevels = requires { typename Block::Kind; };

template <class Block>
FORERUN_INLINE decltype(auto) group_of(const Block& block, [[maybe_unused]] int group) {
  if constexpr (Block::kGroups > 1)
    return typename Block::Group{block, group};
  else
    return (block);
}

template <class Block>
FORERUN_INLINE Floats weight_of(const Block& block, int group, int input, int strip) {
  if constexpr (HasLevels<Block>) {
    using Kind = typename Block::Kind;
    const auto& own = group_of(block, group);
    const int first = input / Kind::kSpan * Kind::kSpanFactors;
    const Floats level = to_floats(own.levels(input / 4, strip) >> (input % 4 * 8) & 0xffu);
    const Floats weight = (level - float{Kind::kZero}) * own.factor(first, strip);
    return Kind::kOffsets ? weight + own.factor(first + 1, strip) : weight;
  } else {
    return block.get(input, strip);
  }
}

template <class Block>
size_t panel_bytes(int groups) {
  const int blocks = (groups + Block::kGroups - 1) / Block::kGroups;
  if constexpr (Block::kGroups > 1)
    return blocks * sizeof(Block) - (blocks * Block::kGroups - groups) * sizeof(Block::codes[0]);
  return blocks * sizeof(Block);
}
