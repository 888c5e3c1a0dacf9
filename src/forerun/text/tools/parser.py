"""Splits a reply into reasoning, content and calls while it streams."""

from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats import Framed
from forerun.text.tools.grammar import Layout, Thinking
from forerun.text.tools.reply import Content, Event, Reply


class ReplyParser:
    """Parses one reply. Joined, its events do not depend on how the text was cut."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._format = layout.format
        self._think, self._think_end = layout.format.thought_tags
        self._cursor = Cursor()
        self._reply = Reply(layout.tools, layout.constrains_calls)
        self._reply.thought.keep_leading = layout.continues and layout.thinking is Thinking.BEGUN
        is_exact = layout.exact_answer and not layout.must_call
        if isinstance(self._format, Framed):
            self._reading = self._format.read_reply(self._cursor, self._reply, is_exact)
        else:
            self._reading = self._read_exact() if is_exact else self._read_free()

    def push(self, text: str) -> list[Event]:
        if self._layout.is_plain:
            return [Content(text)] if text else []
        self._cursor.feed(text)
        return self._advance()

    def finish(self) -> list[Event]:
        """Releases the text that was held back because it could have begun a tag."""
        self._cursor.end()
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._reading, None)
        return self._reply.drain()

    def _read_free(self) -> Reading[None]:
        cursor, reply = self._cursor, self._reply
        thinks = self._layout.thinking is Thinking.BEGUN
        if self._layout.thinking is Thinking.POSSIBLE:
            thinks = yield from cursor.accept_after_space(self._think)
        if thinks:
            yield from self._read_thought()
            reply.prose.keep_leading = False
        yield from self._read_text_and_calls()

    def _read_exact(self) -> Reading[None]:
        """Drops only what the grammar itself puts ahead of an answer."""
        cursor, reply = self._cursor, self._reply
        thinks = self._layout.thinking is Thinking.BEGUN
        if self._layout.thinking is Thinking.POSSIBLE:
            thinks = yield from cursor.accept(self._think)
            thinks = thinks or (yield from cursor.accept("\n" + self._think))
        if thinks:
            yield from self._read_thought()
            if reply.calls:
                yield from self._read_text_and_calls()
                return
            gap = self._format.after_thought
            if self._format.answer_tags:
                yield from cursor.skip_space()
            elif not (yield from cursor.accept(gap)):
                cursor.accept_cut_off(gap)
            cursor.settle()
        for beginning in self._format.call_beginnings(reply.tools) if reply.tools else ():
            if (yield from cursor.sees(beginning)):
                yield from self._read_text_and_calls()
                return
        if self._format.answer_tags:
            yield from cursor.accept(self._format.answer_tags[0] + "\n")
        yield from cursor.until(reply.content)

    def _read_thought(self) -> Reading[None]:
        """Reads through the closing tag, or through the call that ends the thought."""
        cursor, reply, opener = self._cursor, self._reply, self._format.opener
        label = self._format.thought_label
        if label and self._layout.thinking is Thinking.POSSIBLE:
            _ = (yield from cursor.accept(label)) or cursor.accept_cut_off(label)
        tags = [self._think_end, opener] if self._layout.call_ends_thought else [self._think_end]
        while (yield from cursor.until(reply.thought.write, *tags, due=True)) == opener:
            cursor.settle(keep=opener)
            yield from self._format.read_block(cursor, reply)
            if reply.calls:
                return
            reply.thought.write(cursor.settle())  # it only spoke of the tag
        cursor.settle()

    def _read_text_and_calls(self) -> Reading[None]:
        cursor, reply = self._cursor, self._reply
        tags = list(self._format.answer_tags or ())
        # After a call in a thought, only a closing tag can tell more thought from an answer.
        undecided: list[str] = []
        if in_thought := bool(reply.calls):
            tags += [self._think, self._think_end]

        def write(text: str) -> None:
            (undecided.append if in_thought else reply.prose.write)(text)

        if reply.tools:
            tags += filter(None, [self._format.opener, self._format.inner_opener])
            yield from self._format.read_unannounced(cursor, reply)
        reply.prose.write(cursor.settle())
        met_markup = False
        while tag := (yield from cursor.until(write, *tags, due=in_thought)):
            cursor.settle(keep=tag)
            if tag == self._format.opener:
                yield from self._format.read_block(cursor, reply)
                write(cursor.settle())
            elif tag == self._format.inner_opener:
                yield from self._format.read_inner(cursor, reply)
                write(cursor.settle())
            else:
                met_markup, reply.prose.keep_leading = True, False
                if tag == self._think_end:
                    reply.thought.write("".join(undecided))
                    undecided, in_thought = [], False
        reply.prose.write("".join(undecided))
        if not reply.calls and not met_markup:
            reply.prose.flush()
