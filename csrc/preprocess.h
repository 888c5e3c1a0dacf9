#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels.h"

namespace forerun {

// A [slots, width] array. `data` is null where the caller has none.
template <class T>
struct SlotArray {
  const T* data = nullptr;
  int64_t width = 0;

  explicit operator bool() const { return data != nullptr; }
  const T* operator[](int slot) const { return data + slot * width; }
};

// What each slot feeds in one step. docs/preprocess.md gives the contract.
struct SlotTable {
  int slots = 0;
  const int32_t* fed = nullptr;      // seq_lens_this_time
  const int32_t* prefill = nullptr;  // seq_lens_encoder, read only as zero or not
  const int32_t* cached = nullptr;   // seq_lens_decoder
  const int32_t* outputs = nullptr;  // last rows that need logits; null for the default rule
  // Leading draft columns that earlier passes stored, past `cached`; null for none. A model that
  // grows a draft feeds only the new nodes.
  const int32_t* held = nullptr;
  const bool* paused = nullptr;
  SlotArray<int64_t> input_ids;
  SlotArray<int64_t> draft_tokens;
  SlotArray<int32_t> draft_parents;  // each column's parent column; none means chains
  SlotArray<int32_t> prefill_last_seen;
  SlotArray<int32_t> pages;
  int window = 0;            // keys that a token may see, itself included; 0 for all
  int first_seen = 0;        // the lowest position that any token may see
  bool two_way = false;      // a token sees all of its slot, which must be no tree
  int64_t token_bound = -1;  // rows to return; -1 for exactly those fed
};

// One step's tokens in a flat run, and all that a pass needs to know about them.
struct Batch {
  int slots = 0;
  int tokens = 0;  // the arrays may have a spare tail beyond these
  std::vector<int64_t> ids;
  std::vector<int32_t> slot_of_token;
  std::vector<int32_t> token_starts;  // [slots + 1]
  std::vector<int32_t> positions;
  std::vector<int32_t> mask_offsets;  // [tokens, 2]: the positions [start, end) that a token sees

  std::vector<int32_t> output_starts;  // [slots + 1]
  std::vector<int32_t> output_rows;

  // [tokens, tree_depth]: the draft column of a token's ancestor at each depth, ending with the
  // token itself. All -1 in a slot whose rows form a chain.
  int tree_depth = 0;
  std::vector<int32_t> ancestors;

  std::vector<int32_t> cached;
  std::vector<int32_t> stored;  // each slot's entries in the cache after this pass
  int page_columns = 0;
  std::vector<int32_t> pages;          // [slots, page_columns]
  std::vector<int32_t> cache_entries;  // where each token's key and value go; empty with no pages

  // The same tokens for each window of the model's sliding layers, with those layers' pages.
  std::vector<Batch> sliding;

  // For recurrent layers, if the model has any.
  std::vector<RecurrentStep> steps;
  std::vector<int32_t> step_starts;  // [slots + 1]
  std::span<const RecurrentStep> steps_of(int slot) const {
    return {steps.data() + step_starts[slot], steps.data() + step_starts[slot + 1]};
  }
};

Batch preprocess(const SlotTable& table);

}  // namespace forerun
