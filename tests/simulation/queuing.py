"""Makes the CPU stand in for a device that feeds its own draws, so that the engine runs ahead."""

from forerun.backends.cpu.backend import CpuLogits


def feed_draws(runner, seen):
    run, sent, latest = runner.run, [], []

    class Logits(CpuLogits):
        """A copy, which the next pass spoils unless it was sent."""

        def __init__(self, real):
            super().__init__(real._kernels, real.numpy().copy(), real.experts_read)
            self.declared, self.is_sent = [], False

        def draws(self, count, describe):
            draw = super().draws(count, describe)
            self.declared += [(draw, index) for index in range(count)]
            return draw

        def send(self):
            self.is_sent = True
            sent[:] = [max(draw(index), 0) for draw, index in self.declared]

    def feeding(slots):
        if slots[0].tokens[0] < 0:
            slots = [it._replace(tokens=[sent[-1 - it.tokens[0]]]) for it in slots]
            seen["pass run ahead"] += 1
        for old in latest:
            if not old.is_sent:
                old._values *= -1
        latest.clear()
        latest.append(Logits(run(slots)))
        return latest[0]

    runner.backend.feeds_draws, runner.run = True, feeding
