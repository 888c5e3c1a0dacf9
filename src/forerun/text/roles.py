"""Fits a conversation to a template that takes only some orders of roles."""

import itertools
from collections.abc import Callable
from typing import Any

Turn = dict[str, Any]

INSTRUCTING = ("system", "developer")
_MAX_PROBED = 3  # a template that takes so many instructions in a row takes any number


def fit_roles(turns: list[Turn], takes: Callable[..., bool]) -> list[Turn]:
    """Instructions that the template would refuse or leave out join the first message, if they
    follow it. Later ones become the user's words, so that the prompt still begins as it did."""
    count = len(list(itertools.takewhile(lambda turn: turn["role"] in INSTRUCTING, turns)))
    leading, rest = turns[:count], turns[count:]
    roles = [turn["role"] for turn in leading[:_MAX_PROBED]]
    if count > 1 and not takes(*roles, "user") and takes(roles[0], "user"):
        leading = [_joined(leading)]
    present = {turn["role"] for turn in rest}.intersection(INSTRUCTING)
    # A template may keep only the last instructions, so the probe has the first ones too.
    start = [role for role in roles[:1] if present and takes(role, "user")] + ["user", "assistant"]
    lost = {role for role in present if not takes(*start, role, "user")}
    if lost and takes(*start, "user"):
        rest = _as_users(rest, lost)
    return leading + rest


def join_users(turns: list[Turn]) -> list[Turn]:
    """Each run of the user's messages as one."""
    joined: list[Turn] = []
    for role, run in itertools.groupby(turns, lambda turn: turn["role"]):
        own = list(run)
        joined += [_joined(own)] if role == "user" else own
    return joined


def _as_users(turns: list[Turn], roles: set[str]) -> list[Turn]:
    """Each joins the user's messages beside it, as many templates demand that roles alternate."""
    fitted: list[Turn] = []
    for _, run in itertools.groupby(turns, lambda turn: turn["role"] in {"user", *roles}):
        own = list(run)
        is_mixed = any(turn["role"] in roles for turn in own)
        fitted += [_joined(own) | {"role": "user"}] if is_mixed else own
    return fitted


def _joined(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)}
