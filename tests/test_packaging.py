"""What pyproject.toml asks for. `.ci/bounds` resolves it and runs at its lower bounds."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}  # from the metadata of PyPI's builds for Linux


def allows(name, version):
    """With every extra at once."""
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    wanted = [Requirement(it) for group in groups for it in group]
    return all(version in it.specifier for it in wanted if it.name == name)


def test_triton_is_the_one_that_pypis_torch_requires():
    [torch] = (it for it in PROJECT["optional-dependencies"]["test"] if it.startswith("torch=="))
    assert allows("triton", TRITON_OF_TORCH[torch.removeprefix("torch==")])


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("gguf", "0.17.1"),  # has no MXFP4
        ("huggingface_hub", "2.1.1"),  # cannot open another program's download if the hub is down
        ("prometheus_client", "0.22.1"),  # lacks a name that the server imports
        ("llguidance", "2.0.0"),
        ("ray", "2.999.0"),
        ("uvicorn", "0.999.0"),
    ],
)
def test_releases_that_fail_or_may_are_kept_out(name, version):
    assert not allows(name, version)
