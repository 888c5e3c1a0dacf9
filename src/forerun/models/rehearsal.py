"""A model writes a little seeded text, which shows a quantizer what its matrices will meet."""

from collections.abc import Callable

from forerun.backends.contract import Backend, Draw, Filters, Ops, Tensor
from forerun.batch import Slot
from forerun.config import EngineConfig
from forerun.models.cache_layout import CacheLayout
from forerun.models.cache_manager import KVCacheManager
from forerun.models.model import Model
from forerun.models.settings import Settings
from forerun.pages import PagePool, PageTable, pages_for
from forerun.recurrent import StatePool

# Three times as many tokens give no better weights.
_TEXTS, _TOKENS = 8, 64
_FILTERS = Filters(temperature=1.0, min_p=0.0, top_k=0, top_p=1.0)


def rehearse(
    model: Model,
    settings: Settings,
    backend: Backend,
    max_len: int,
    on_step: Callable[[float], None],
) -> None:
    """No option changes the text: it has a cache of its own, and LongRoPE's short table."""
    length = min(_TOKENS, model.max_positions)
    layout = CacheLayout(model.cache_specs, backend, EngineConfig(model=settings.name))
    layout.eviction_window = 0
    states = StatePool(_TEXTS + 1, _TEXTS, None, False) if layout.recurrent_groups else None
    kv = KVCacheManager(backend, layout, PagePool(_TEXTS * pages_for(length), 0), states)

    def forward(ops: Ops) -> Tensor:
        return model.logits(ops, model.hidden_states(ops, kv.layers)[-1], model.output)

    model.set_max_len(length)
    run = backend.record(forward)
    model.set_max_len(max_len)

    texts = {PageTable(): _opening(model, settings, index) for index in range(_TEXTS)}
    for table, text in texts.items():
        kv.allocate(table, text)
    for step in range(length):
        slots = []
        for table, text in texts.items():
            kv.reserve(table, 1)
            slots.append(Slot([text[step]], step, table.pages, 1, [-1], table=table))
        logits = run(backend.preprocess(kv.slot_table(slots)))
        draws = [Draw(row, None, _FILTERS, row, step) for row in range(_TEXTS)]
        drawn = logits.draws(_TEXTS, draws.__getitem__)
        for row, (table, text) in enumerate(texts.items()):
            kv.commit(table, text, [0])
            if len(text) == step + 1:
                text.append(max(drawn(row), 0))  # -1 for logits that are not finite
        on_step((step + 1) / length)


def _opening(model: Model, settings: Settings, index: int) -> list[int]:
    """Some models write nonsense without their bos token. Words have lower ids than rare pieces."""
    bos = settings.config.get("bos_token_id")
    word = (index + 1) * model.vocab_size // (4 * _TEXTS)
    return [bos, word] if type(bos) is int and 0 <= bos < model.vocab_size else [word]
