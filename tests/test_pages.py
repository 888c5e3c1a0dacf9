from hypothesis import given
from hypothesis import strategies as st

from forerun.pages import PAGE_TOKENS, PagePool, PageTable


def serve(pool, tokens):
    table = PageTable()
    assert pool.admit(table, tokens, len(tokens) - 1)
    hit, pages = table.cached, list(table.pages)
    pool.advance(table, tokens, len(tokens))
    pool.release(table)
    return hit, pages


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    pool = PagePool(6, idle_limit=6)
    old, new = [1] * 97, [2] * 65
    serve(pool, old), serve(pool, new), serve(pool, [3] * 33)
    assert serve(pool, old)[0] == 64


def test_idle_pages_are_reused_before_more_memory_is_touched():
    pool = PagePool(1000, idle_limit=4)
    touched = {page for token in range(50) for page in serve(pool, [token] * 64)[1]}
    assert len(touched) <= 6


moves = st.tuples(st.sampled_from(["admit", "draft", "fork", "release"]), st.integers(0, 150))


@given(st.lists(moves, max_size=60), st.sampled_from([0, 2, 9]))
def test_pages_add_up_and_hold_what_their_tables_expect(script, idle_limit):
    pool, live, contents = PagePool(9, idle_limit), [], {}

    def prefixes(table, tokens):
        for index, page in enumerate(table.pages[: table.cached // PAGE_TOKENS]):
            yield page, tokens[: (index + 1) * PAGE_TOKENS]

    for move, number in script:
        table, tokens = live[number % len(live)] if live else (None, None)
        if move == "admit":
            table, tokens = PageTable(), [0] * 40 + [number % 3] * number
            if pool.admit(table, tokens, len(tokens) - 1):
                assert all(contents[page] == prefix for page, prefix in prefixes(table, tokens))
                pool.advance(table, tokens, len(tokens))
                contents.update(prefixes(table, tokens))
                live.append((table, tokens))
        elif table and move == "draft":
            pool.grow_towards(table, len(tokens) + number)
            contents.update(dict.fromkeys(table.pages[table.cached // PAGE_TOKENS :]))
            pool.trim(table, len(tokens))
        elif table and move == "fork" and pool.fork(table, child := PageTable(), len(tokens)):
            live.append((child, tokens))
        elif table and move == "release":
            pool.release(live.pop(number % len(live))[0])
        pool.audit(table for table, _ in live)
        assert all(contents[page] == prefix for own in live for page, prefix in prefixes(*own))
