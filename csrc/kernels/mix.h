// The Walsh-Hadamard transform of one block's inputs. It is orthogonal and its own inverse, so
// mixing both weights and inputs leaves their product as it was, while an outlier is spread out.
#pragma once

constexpr float kMixScale = 0.176776695f;  // kGroup ** -0.5

template <int Count, int Stride = 1>
FORERUN_INLINE void mix_vectors(Floats* values, float scale) {
  FORERUN_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    FORERUN_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      const Floats a = values[i * Stride], b = values[(i + distance) * Stride];
      values[i * Stride] = a + b, values[(i + distance) * Stride] = a - b;
    }
  }
  FORERUN_UNROLL
  for (int i = 0; i < Count; ++i) values[i * Stride] *= scale;
}

// For inputs that each have a vector, or that share vectors whose lanes are already mixed.
template <int Inputs, int GroupVectors = kGroup>
FORERUN_INLINE void mix_block(Floats* values) {
  constexpr int kGroups = Inputs / kGroup;
  static_assert(kGroups == 1 || kGroups == 4 || kGroups == 8);
  constexpr float kScale = kGroups == 4 ? 0.5f : 2 * kMixScale;  // kGroups ** -0.5
  for (int group = 0; group < Inputs / kGroup; ++group)
    mix_vectors<GroupVectors>(values + group * GroupVectors, kMixScale);
  if constexpr (Inputs > kGroup)
    for (int i = 0; i < GroupVectors; ++i) mix_vectors<kGroups, GroupVectors>(values + i, kScale);
}

// For inputs that lie along the lanes.
template <int Inputs>
FORERUN_INLINE void mix_lanes(Floats* values) {
  for (int i = 0; i < Inputs / kLanes; ++i) {
    FORERUN_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2)
      values[i] = exchange(values[i], distance) +
                  ((lane_numbers() & distance) != 0 ? -values[i] : values[i]);
  }
  mix_block<Inputs, kGroupVectors>(values);
}
