// The table of kernels that each instruction set fills in, and the plain data that they take.
//
// Nothing here may define a function: the linker could keep the copy that was compiled for an
// instruction set which the machine lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

constexpr int kGroup = 32;        // inputs that share a scale; also the unit of padding
constexpr int kUnitInputs = 256;  // that share the units of their scales
constexpr int kPageTokens = 32;   // tokens in a page of the KV cache
constexpr int kMaxTreeRows = 128;
constexpr int kMaxBlockRows = 96;    // rows in one matrix task
constexpr int kMaxQueries = 48;      // queries in one attention task
constexpr int kSegmentTokens = 128;  // keys between two updates of a running softmax
constexpr int kSpanTokens = 512;     // keys whose softmax starts afresh, so that threads can share
constexpr int kMaxTaps = 16;         // of a short convolution
constexpr int kConvChannels = 1024;  // in one task of it

// backends/levels.py describes all from int4 on.
enum class Format {
  f32,
  f16,
  bf16,
  int8,
  int4,
  q8_0,
  q4_k,
  mxfp4,
  q4_1,
  q5_0,
  q5_1,
  iq4_nl,
  iq4_xs,
  q2_k,
  q5_k,
  q6_k,
  fit4,
  fit6,
  count
};

// A weight matrix, stored as panels of two strips of output columns, one column per vector lane.
// A panel is blocks, each for one group of inputs or for several.
struct MatrixView {
  char* blocks;
  size_t panel_bytes;
  const float* bias;  // in the order of the panels' columns, or null
  int inputs;
  int groups;
  int outputs;
  bool gated;  // a panel's first strip is the gate of its second
};

// How hard to look for each scale when quantizing.
struct Fitting {
  bool is_rough;
  const float* importance;  // of each input, padded to whole groups, or null
};

// Rows of input as a format's kernel reads them: [tile, group, row in the tile].
struct PreparedRows {
  char* blocks;
  float* scales;
};

// How a gated matrix combines its parts. The backend contract defines these.
struct Glu {
  enum { silu, gelu, clamped } kind;
  float alpha, limit;
};

struct MatrixTask {
  int rows;
  int first_panel, panels;
  const float* residual;  // or null
  float* output;
  size_t stride;  // of the rows of both
  Glu glu;
};

// As `Levels` in backends/levels.py.
struct LevelRows {
  const uint8_t* codes;
  const float *factors, *units;
};

struct MatrixKernels {
  int group_inputs;  // a multiple of kGroup
  int input_group_bytes;
  int tile_rows, tile_panels;
  bool scales_rows;  // or else a row can be prepared a few groups at a time
  size_t (*panel_bytes)(int groups);
  // These three return false if a weight is not finite. One that is null does not suit the format.
  bool (*pack_strip)(const MatrixView&, int strip, const void* rows, int count, Format source,
                     Fitting);
  bool (*copy_levels)(const MatrixView&, int strip, const LevelRows&, int first, int count);
  bool (*copy_blocks)(const MatrixView&, int strip, const uint8_t* rows, int count);
  int spans, span_factors;  // in a group of levels
  bool has_units;
  int stored_group_bytes;  // in GGUF's blocks
  void (*read_column)(const MatrixView&, int column, float* weights);
  void (*copy_column)(const MatrixView& from, int column, const MatrixView& to, int place);
  void (*prepare_row)(const MatrixView&, const float* input, int row, const PreparedRows&);
  void (*multiply)(const MatrixView&, const PreparedRows&, const MatrixTask&);
};

// One head of one layer in page 0 of the cache. Keys are [dimension, token], so that a score needs
// no sum across lanes. Values follow as [dimension / kGroup, token, dimension % kGroup]. In
// int8, the largest size in each key and then in each value follows, in float16.
struct HeadView {
  char* data;
  size_t page_stride, head_stride;
  int head_dim;
  int padded_dim;
  int key_dim;  // head_dim, or 0 in a latent cache, whose values are its keys
};

// Some of the queries of one slot that share a key-value head. Query i is head i % group of the
// slot's row i / group, and the pointers are those of the slot's first row.
struct AttentionTask {
  HeadView head;
  const int32_t* pages;
  int cached, stored;  // a tree's entries lie between these
  int first_query, queries, group;
  const float* input;
  size_t input_stride;
  float* output;
  size_t output_stride;
  const int32_t* mask_offsets;
  const int32_t* ancestors;  // null for a chain
  int tree_depth;
  float scale;
  const float* sinks;  // for each head of the group, or null
  float* scratch;      // (3 * kMaxQueries + kPageTokens) * padded_dim
  int first_span, end_span;
  size_t span_stride;
  // If given, each span's results go here for `merge`, as [span, query, padded_dim + 2].
  float* partials;
};

struct CacheKernels {
  void (*store)(const HeadView&, int entry, const float* key, const float* value);
  void (*attend)(const AttentionTask&);
  void (*merge)(const AttentionTask&);
};

enum class Activation { none, sigmoid, silu };

// batch.py describes these.
constexpr int kZeros = -1, kCarry = -2;
struct RecurrentStep {
  int32_t token, log, load, save;
};

// One slot's steps over a block of channels. The pointers are to the block's first, in row 0.
struct ConvTask {
  const RecurrentStep *steps, *end;
  int taps, channels;
  size_t width;  // of the rows of the input, the output, the weights and a state
  const float *input, *weights;
  float *output, *states, *log;
  size_t state_stride, log_stride;
  Activation activation;
};

// A token's row, prepared for the delta rule. It begins with its keys, and these are the offsets of
// the other parts. An overlap is a head's key times its query.
struct DeltaLayout {
  int key_heads, value_heads, key_dim, value_dim;
  int values, decays, betas, queries, overlaps;
  size_t width;
};

// One slot's steps over one value head, whose state is [tile of columns, key, column in the tile].
struct DeltaTask {
  const RecurrentStep *steps, *end;
  const DeltaLayout* layout;
  int head, key_head;
  const float *rows, *log;
  float *output, *states;
  size_t output_stride, state_stride, log_stride;
  int state_count;  // a step's state beyond these is a tile of the scratch, after its first
  float* scratch;   // (1 + kMaxTreeRows) * key_dim * kGroup
};

struct Kernels {
  const char* name;
  int lanes;
  MatrixKernels matrix[int(Format::count)];  // by Format
  MatrixKernels long_int8[2];  // in int8's place, the first whose blocks a matrix's inputs fill
  CacheKernels cache[3];       // of f32, f16 and int8
  void (*rms_norm)(const float* input, const float* weight, float epsilon, int width,
                   float* output);
  // `input` is `width` gates and then as many values.
  void (*geglu)(const float* input, int width, float* output);
  // `turn` is the cosines and then the sines.
  void (*rotate_halves)(float* head, const float* turn, int pairs);
  void (*rotate_neighbours)(float* head, const float* turn, int pairs);
  int (*argmax)(const float* values, int count);
  // How many leading values, in whole groups, lie below `floor`.
  int (*skip_below)(const float* values, int count, float floor);
  // Writes exp((value - shift) * scale) for each value, and returns their sum.
  double (*exponentials)(const float* values, int count, float shift, float scale, float* output);
  void (*gate)(const float* input, const float* gates, bool one_gate, Activation, int width,
               float* output);
  void (*soft_cap)(const float* input, float cap, int width, float* output);
  void (*convolve)(const ConvTask&);
  void (*prepare_delta_row)(const DeltaLayout&, const float* qkv, const float* gates,
                            const float* rates, const float* biases, float* row);
  void (*delta_rule)(const DeltaTask&);
};

extern "C" {
extern const Kernels forerun_portable_kernels, forerun_avx2_kernels, forerun_avx512bw_kernels,
    forerun_avx512_kernels, forerun_neon_kernels;
}

}  // namespace forerun
