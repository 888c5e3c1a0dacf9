// The Walsh-Hadamard transform of one group. It is orthogonal and its own inverse, so mixing both
// weights and inputs leaves their product as it was, while an outlier is spread over the group.
#pragma once

constexpr float kMixScale = 0.176776695f;  // kGroup ** -0.5

template <int Count>
FORERUN_INLINE void mix_vectors(Floats* values) {
  FORERUN_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    FORERUN_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      const Floats a = values[i], b = values[i + distance];
      values[i] = a + b, values[i + distance] = a - b;
    }
  }
  FORERUN_UNROLL
  for (int i = 0; i < Count; ++i) values[i] *= kMixScale;
}

// For a group that lies along the lanes.
FORERUN_INLINE void mix_group(Floats* values) {
  FORERUN_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    FORERUN_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2)
      values[i] = exchange(values[i], distance) +
                  ((lane_numbers() & distance) != 0 ? -values[i] : values[i]);
  }
  mix_vectors<kGroupVectors>(values);
}
