"""`forerun check-backend`."""

from typing import Annotated

import typer

from forerun.cli import terminal
from forerun.errors import DeviceError, OptionError


def check_backend(
    device: Annotated[str, typer.Argument(metavar="DEVICE", help="Any value of --device.")],
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the checks whose names hold this.")
    ] = "",
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1024, help="CPU threads. [default: the fast cores]"),
    ] = None,
) -> None:
    """Check each of a backend's operations against a slow reference, and then its exactness."""
    from forerun.conformance import suite

    checks = {name: it for name, it in suite.checks_of(device, threads).items() if only in name}
    if not checks:
        raise OptionError(f"no check has {only!r} in its name")
    width, failed = max(map(len, checks)), 0
    terminal.write(f"{'Check':{width}}  Result  Seconds  Detail\n")
    for name, check in checks.items():
        passed, detail, seconds = suite.run(check)
        failed += not passed
        terminal.write(
            f"{name:{width}}  {'ok' if passed else 'FAILED':6}  {seconds:7.1f}  {detail}\n"
        )
    if failed:
        raise DeviceError(f"{device} failed {failed} of {len(checks)} checks")
    terminal.write(f"{device} passed all {len(checks)} checks\n")
