#include "preprocess.h"

#include <algorithm>

#include "kernels.h"
#include "require.h"

namespace forerun {

namespace {

constexpr int64_t kMaxTokens = 1 << 24;
constexpr int kMaxPosition = 1 << 30;

bool reads_drafts(const SlotTable& table, int slot) {
  return table.draft_tokens && !table.prefill[slot];
}

int held_columns(const SlotTable& table, int slot) {
  return table.held && table.fed[slot] && reads_drafts(table, slot) ? table.held[slot] : 0;
}

int depth_of(const int32_t* parents, int column) {
  int depth = 0;
  for (; column; column = parents[column]) ++depth;
  return depth;
}

// The parent of each of a slot's columns, or null when each follows the one before.
const int32_t* branching_parents(const SlotTable& table, int slot) {
  if (!table.draft_parents || !reads_drafts(table, slot)) return nullptr;
  const int32_t* parents = table.draft_parents[slot];
  for (int column = 1; column < held_columns(table, slot) + table.fed[slot]; ++column)
    if (parents[column] != column - 1) return parents;
  return nullptr;
}

int output_count(const SlotTable& table, int slot) {
  if (table.outputs) return table.outputs[slot];
  return table.prefill[slot] ? std::min(table.fed[slot], 1) : table.fed[slot];
}

void check_slot(const SlotTable& table, int slot) {
  const int fed = table.fed[slot];
  require(fed >= 0, "a slot's token count is negative");
  if (fed == 0) {
    require(output_count(table, slot) == 0, "an idle slot has no rows for logits");
    return;
  }
  const int cached = table.cached[slot];
  require(cached >= 0 && cached <= kMaxPosition, "a slot's cached length is out of range");
  require(held_columns(table, slot) >= 0, "a slot's count of held drafts is negative");
  const int64_t columns = int64_t{held_columns(table, slot)} + fed;
  const int outputs = output_count(table, slot);
  require(outputs >= 0 && outputs <= fed, "a slot asks for logits of rows that it does not feed");
  if (reads_drafts(table, slot)) {
    require(columns <= table.draft_tokens.width,
            "a slot feeds more tokens than draft_tokens is wide");
    require(!table.draft_parents || columns <= table.draft_parents.width,
            "a draft lacks its parents");
  } else if (table.input_ids) {
    require(fed <= table.input_ids.width, "a slot feeds more tokens than input_ids is wide");
  }
  if (table.prefill_last_seen && table.prefill[slot]) {
    require(fed <= table.prefill_last_seen.width,
            "attn_mask_offsets_full is narrower than a chunk");
    for (int row = 0; row < fed; ++row)
      require(table.prefill_last_seen[slot][row] <= kMaxPosition, "a mask offset is out of range");
  }
  if (const int32_t* parents = branching_parents(table, slot)) {
    require(!table.two_way, "a tree cannot be seen both ways");
    require(columns <= kMaxTreeRows, "a draft tree has too many nodes");
    for (int column = 1; column < columns; ++column)
      require(parents[column] >= 0 && parents[column] < column,
              "a draft node must come after its parent");
  }
  if (table.pages) {
    const int64_t needed = ceil_div<int64_t>(cached + columns, kPageTokens);
    require(needed <= table.pages.width, "a slot has too few pages");
    for (int column = 0; column < needed; ++column) {
      const int page = table.pages[slot][column];
      require(page >= 0 && page < kMaxPosition / kPageTokens, "a page number is out of range");
    }
  }
}

int visible_end(const SlotTable& table, int slot, int row, int position) {
  if (table.paused && table.paused[slot]) return 0;
  const bool two_way = table.prefill_last_seen && table.prefill[slot];
  return (two_way ? table.prefill_last_seen[slot][row] : position) + 1;
}

void pack_slot(const SlotTable& table, int slot, Batch& batch) {
  const int first = batch.token_starts[slot];
  const int fed = table.fed[slot], held = held_columns(table, slot);
  const int cached = table.cached[slot];
  const SlotArray<int64_t>& ids = reads_drafts(table, slot) ? table.draft_tokens : table.input_ids;
  const int32_t* parents = branching_parents(table, slot);
  for (int row = 0; row < fed; ++row) {
    const int token = first + row;
    const int column = held + row, place = cached + column;
    // A node's position comes from its depth; its place in the cache comes from its column.
    const int position = parents ? cached + depth_of(parents, column) : place;
    const int end = visible_end(table, slot, row, position);
    if (ids) batch.ids[token] = ids[slot][column];
    batch.slot_of_token[token] = slot;
    batch.positions[token] = position;
    batch.mask_offsets[2 * token] =
        std::max(std::min(table.first_seen, end), table.window ? end - table.window : 0);
    batch.mask_offsets[2 * token + 1] = table.two_way ? cached + held + fed : end;
    if (table.pages)
      batch.cache_entries[token] =
          table.pages[slot][place / kPageTokens] * kPageTokens + place % kPageTokens;
    if (parents) batch.tree_depth = std::max(batch.tree_depth, position - cached + 1);
  }
  for (int row = fed - output_count(table, slot); row < fed; ++row)
    batch.output_rows.push_back(first + row);
  batch.stored.push_back(cached + held + fed);
  batch.output_starts.push_back(static_cast<int32_t>(batch.output_rows.size()));
}

void list_ancestors(const SlotTable& table, int slot, Batch& batch) {
  const int32_t* parents = branching_parents(table, slot);
  if (!parents) return;
  for (int row = 0; row < table.fed[slot]; ++row) {
    const size_t token = batch.token_starts[slot] + row;
    int column = held_columns(table, slot) + row;
    for (int depth = depth_of(parents, column); depth >= 0; --depth, column = parents[column])
      batch.ancestors[token * batch.tree_depth + depth] = column;
  }
}

}  // namespace

Batch preprocess(const SlotTable& table) {
  require(table.window >= 0 && table.first_seen >= 0, "the attention window is negative");
  require(!table.pages || !table.prefill_last_seen, "two-way blocks cannot be run");
  Batch batch;
  batch.slots = table.slots;
  batch.token_starts = batch.output_starts = {0};
  for (int slot = 0; slot < table.slots; ++slot) {
    check_slot(table, slot);
    require(batch.tokens + int64_t{table.fed[slot]} <= kMaxTokens, "the batch has too many tokens");
    batch.token_starts.push_back(batch.tokens += table.fed[slot]);
  }
  const int64_t rows = table.token_bound < 0 ? batch.tokens : table.token_bound;
  require(rows >= batch.tokens, "the token count given is below the tokens that the slots feed");
  require(rows <= kMaxTokens, "the token count given is too large");

  batch.ids.resize(rows);
  batch.slot_of_token.assign(rows, -1);
  batch.positions.resize(rows);
  batch.mask_offsets.resize(2 * rows);
  batch.cached.assign(table.cached, table.cached + table.slots);
  if (table.pages) {
    batch.page_columns = static_cast<int>(table.pages.width);
    batch.pages.assign(table.pages[0], table.pages[table.slots]);
    batch.cache_entries.resize(batch.tokens);
  }
  for (int slot = 0; slot < table.slots; ++slot) pack_slot(table, slot, batch);
  batch.ancestors.assign(rows * batch.tree_depth, -1);
  for (int slot = 0; slot < table.slots; ++slot) list_ancestors(table, slot, batch);
  return batch;
}

}  // namespace forerun
