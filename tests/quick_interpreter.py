"""Takes idle work out of Triton's interpreter. None of this changes what a kernel does."""

import dataclasses
from unittest.mock import patch

from triton.runtime import interpreter

from forerun.backends.cuda import gpu, passes

WARM_UP = passes.CudaPass.warm_up


def hasten(monkeypatch):
    # It works out every integer sum twice, for an overflow check that is off outside debug mode.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)

    # It patches the whole language again for each call of a helper. Once in a launch is enough.
    function, patched = interpreter.InterpretedFunction, set()
    launch, call = function.run, function.__call__

    def run(self, *arguments, **settings):
        patched.clear()
        return launch(self, *arguments, **settings)

    def call_helper(self, *arguments, **settings):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **settings)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **settings)

    monkeypatch.setattr(function, "run", run)
    monkeypatch.setattr(function, "__call__", call_helper)

    # Warming up launches every program of every size, on no rows. Planning them is enough here.
    def plan(*arguments):
        with patch.object(gpu.Launch, "__call__", lambda _: None):
            WARM_UP(*arguments)

    monkeypatch.setattr(passes.CudaPass, "warm_up", plan)
