"""What made a job's rows, beside its options: the model's files, the processor and the release."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.replicas.driver import ReplicaDriver


class Origin(NamedTuple):
    files: dict[str, str]  # the digest of each file that the engine read, by name
    isa: str
    release: str

    @classmethod
    def of(cls, driver: "Driver | ReplicaDriver") -> "Origin":
        """For an engine in this process, it reads all the weights again."""
        from importlib.metadata import distributions

        from forerun.driver import Driver
        from forerun.replicas import identity

        if isinstance(driver, Driver):
            files = identity.digests_of_files(driver.engine)
        else:
            files = identity.files_of(driver.identity)
        release = next((it.version for it in distributions(name="forerun")), "unknown")
        return cls(files, driver.isa, release)

    def changed_file(self, now: "Origin") -> str | None:
        """Only contents count, so that a GGUF may be renamed."""
        changed = [name for name, it in self.files.items() if it not in now.files.values()]
        if now.release == self.release:  # a later one may read more files of the same model
            changed += [name for name, it in now.files.items() if it not in self.files.values()]
        return min(changed, default=None)

    def notice(self, now: "Origin") -> str | None:
        if (self.release, self.isa) == (now.release, now.isa):
            return None
        return (
            f"the rows so far came from Forerun {self.release} on {self.isa}, and the rest will "
            f"come from {now.release} on {now.isa}, whose replies can differ slightly"
        )
