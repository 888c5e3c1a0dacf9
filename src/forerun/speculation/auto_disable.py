"""What speculation has really gained over plain decoding. It pauses when that turns to a loss."""

_RETRY_SHARE = 0.005  # of plain decoding's time, which may be lost on trying again
_OPENING_STEPS = 1.5  # of credit at the start
_MAX_STEPS = 8  # of credit, so that old gains cannot hide new losses for long
_FADE = 0.95


class AutoDisable:
    def __init__(self) -> None:
        self._credit = float(_OPENING_STEPS)
        self._totals: dict[int, tuple[float, float]] = {}

    @property
    def is_enabled(self) -> bool:
        return self._credit > 0

    def speedup(self, sequences: int) -> float:
        """Of recent steps with about this many sequences."""
        work, time = self._totals.get(sequences.bit_length(), (1.0, 1.0))
        return max(1.0, work / time)

    def record_plain_step(self) -> None:
        """A step went by with no speculation."""
        if not self.is_enabled:
            self._credit += _RETRY_SHARE

    def record(self, sequences: int, gained: float, spent: float) -> None:
        """What a step's drafts saved and what they cost, both in plain steps."""
        # One step that the system held up, or that indexed a long prompt, must not buy a pause.
        spent = min(max(spent, 0.0), gained + 0.75)
        # The more replies a step has, the less of its result is luck, and the sooner it decides.
        profit = (gained - spent) * sequences**0.5
        self._credit = min(self._credit + profit + _RETRY_SHARE, _MAX_STEPS)
        work, time = self._totals.get(sequences.bit_length(), (4.0, 4.0))
        self._totals[sequences.bit_length()] = (work * _FADE + 1 + gained, time * _FADE + 1 + spent)
