from hypothesis import given
from hypothesis import strategies as st

from forerun.speculation.ngram import NgramDrafter


class Reply:
    def __init__(self, tokens):
        self.tokens = tokens


def chain(cursor, length):
    tokens = []
    while cursor and cursor.guesses() and len(tokens) < length:
        tokens.append(cursor.guesses()[0][0])
        cursor = cursor.after(tokens[-1])
    return tokens


def test_the_longest_match_wins_over_the_latest():
    reply = Reply([1, 2, 3, 40, 41, 9, 3, 50, 1, 2, 3])
    assert chain(NgramDrafter().cursor(reply), 2) == [40, 41]
    assert chain(NgramDrafter(1, 1).cursor(reply), 2) == [50, 1]
    assert NgramDrafter(4).cursor(reply) is None


def test_a_loop_goes_round_again():
    assert chain(NgramDrafter().cursor(Reply([9, 1, 2, 1])), 5) == [2, 1, 2, 1, 2]


def test_a_long_match_is_kept_through_a_phrase_that_recurs():
    drafter, reply = NgramDrafter(1, 2), Reply([1, 2, 3, 4, 60, 3, 4, 70, 1, 2])
    [(_, first_confidence)] = drafter.cursor(reply).guesses()
    reply.tokens += [3, 4]
    [(token, confidence)] = drafter.cursor(reply).guesses()
    assert token == 60 and confidence > first_confidence


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 3))
def test_a_guess_exists_when_a_scan_finds_one(tokens, size):
    drafter, reply = NgramDrafter(size, size + 1), Reply([])
    for token in tokens:
        reply.tokens.append(token)
        known = reply.tokens
        followers = {
            known[at] for at in range(size, len(known)) if known[at - size : at] == known[-size:]
        }
        guessed = chain(drafter.cursor(reply), 1)
        assert guessed[0] in followers if followers else not guessed


def test_a_step_reads_no_more_of_a_longer_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    def reads(length):
        drafter, reply = NgramDrafter(), Reply(Counted(range(length)))
        drafter.cursor(reply)
        reply.tokens.reads = 0
        reply.tokens.append(3)
        assert chain(drafter.cursor(reply), 2) == [4, 5]
        return reply.tokens.reads

    assert reads(10_000) == reads(10)
