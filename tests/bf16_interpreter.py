"""Gives Triton's interpreter the bf16 arithmetic that it lacks. It stores bf16 as integers."""

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def teach_bf16(monkeypatch):
    def wide(it):
        if it.dtype.scalar != tl.bfloat16:
            return it
        return TensorHandle(it.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def narrow(values):
        return TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def rounding(name):
        plain = getattr(InterpreterBuilder, name)

        def operation(builder, *handles):
            result = plain(builder, *map(wide, handles))
            return narrow(result.data) if handles[0].dtype.scalar == tl.bfloat16 else result

        return operation

    def cast(builder, it, kind):
        return narrow(wide(it).data) if kind.scalar == tl.bfloat16 else to(builder, wide(it), kind)

    to, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    changes = {name: rounding(name) for name in ("create_fmul", "create_fma")} | {
        "cast_impl": cast,
        "get_bf16": lambda _, value: narrow(np.array([value])),
        "create_dot": lambda it, left, right, *rest: dot(it, wide(left), wide(right), *rest),
    }
    for name, change in changes.items():
        monkeypatch.setattr(InterpreterBuilder, name, change, raising=False)
