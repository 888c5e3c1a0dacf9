"""What goes wrong in a scenario: drafters that misbehave, slow grammars and passes that fail."""

from concurrent.futures import Future
from unittest.mock import patch

from forerun import OptionError
from forerun.recurrent import StatePool
from forerun.sampling import matchers
from forerun.speculation.proposer import Proposer
from forerun.text.lark import grammar_of


class Injected(RuntimeError):
    pass


class Oracle(Proposer):
    """It knows the replies, and gives decoys beside a guess that is right at the rate `skill`."""

    name = "oracle"

    def __init__(self, rng, vocab_size):
        self.rng, self.vocab_size = rng, vocab_size
        self.skill = 0.9
        self.texts = []

    def cursor(self, reply):
        known = len(reply.tokens)
        text = next((text for text in self.texts if text[:known] == reply.tokens), None)
        return text and _Place(self, text, known)


class _Place:
    def __init__(self, oracle, text, at):
        self.oracle, self.text, self.at = oracle, text, at

    def guesses(self):
        rng, truth = self.oracle.rng, self.text[self.at : self.at + 1]
        decoys = [(token + step) % self.oracle.vocab_size for token in truth for step in (1, -1)]
        tokens = decoys + truth * (rng.random() < self.oracle.skill)
        rng.shuffle(tokens)
        return list(zip(tokens, (0.5, 0.3, 0.15), strict=False))

    def after(self, token):
        return _Place(self.oracle, self.text, self.at + 1)


class Vandal(Proposer):
    """After `patience` calls it does its one kind of harm, at every chance."""

    name = "vandal"
    HARMS = ("cursor", "guesses", "after", "learn", "end", "forget", "bad token", "rewind", "edit")

    def __init__(self, harm, patience):
        self.harm, self.patience = harm, patience

    def strikes(self, harm):
        self.patience -= harm == self.harm
        return harm == self.harm and self.patience < 0

    def may_raise(self, place):
        if self.strikes(place):
            raise Injected(place)

    def cursor(self, reply):
        self.may_raise("cursor")
        if self.strikes("rewind"):
            reply.sampler.draw_for(0, 0, reply.tokens[: reply.prompt_length + 1], ())
        if self.strikes("edit"):
            reply.tokens[-1] = 5
        return self

    def guesses(self):
        self.may_raise("guesses")
        return [(10**6, 0.99)] if self.strikes("bad token") else [(9, 0.3)]

    def after(self, token):
        self.may_raise("after")
        return self

    def end_proposal(self):
        self.may_raise("end")

    def learn(self, checked, logits):
        self.may_raise("learn")

    def forget(self, reply):
        self.may_raise("forget")


class LateWorker:
    """A grammar's worker in this process, whose answers come when the scenario releases them."""

    def __init__(self, scenario, processes, shape):
        self.unanswered, self.shape = scenario.unanswered, shape
        self.grammars = scenario.processor.grammars
        self.replies = {}

    def mask(self, key, reply):
        if key not in self.replies:
            self.grammars.prepare()
            matcher, _ = self.grammars.vocabulary.compile(grammar_of(self.shape), matchers._FULL)
            self.replies[key] = matcher, 0
        matcher, taken = self.replies[key]
        matcher.consume_tokens(reply[taken:])
        (mask, forced), future = matchers.next_mask(matcher), _Unawaited()
        self.replies[key] = matcher, len(reply) + len(forced)

        def answer():
            try:
                if future.set_running_or_notify_cancel():
                    matchers.check(matcher)
                    future.set_result(mask)
            except OptionError as error:
                future.set_exception(error)

        self.unanswered.append(answer)
        return future

    def forget(self, key):
        del self.replies[key]


class _Unawaited(Future):
    def exception(self):
        return super().exception(timeout=0)


def few_states(rng):
    """Recurrent models get as few states, log rows and snapshots as large ones do."""
    most, rows, is_cheap = rng.choice([2, 3, 6, 10**6]), rng.choice([20, 10**6]), rng.random() < 0.3

    def pool(count, log_rows, spare, at_every_page):
        spare = spare if is_cheap else spare and 1
        return StatePool(min(count, most), min(log_rows, rows), spare, is_cheap)

    return patch("forerun.models.cache_layout.StatePool", pool)


def fail_passes(runner, fails):
    """`fails(slots)` gives an exception or None. It comes once the pass has written its cache."""
    run = runner.run

    def failing(slots, *hints):
        logits = run(slots, *hints)
        if error := fails(slots):
            raise error
        return logits

    runner.run = failing


def now_and_then(rng, rate, error):
    """Never twice in a row, since a second failure would rightly end a request."""
    calm = 0

    def fails(slots):
        nonlocal calm
        calm = 0 if calm and rng.random() < rate else calm + 1
        return None if calm else error()

    return fails


def out_of_memory_above(rows):
    return lambda slots: sum(len(slot.tokens) for slot in slots) > rows and MemoryError()


def poisoned(token):
    return lambda slots: any(token in slot.tokens for slot in slots) and Injected("poison")
