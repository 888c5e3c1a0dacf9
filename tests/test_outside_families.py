"""Families from other packages, with the code of docs/families.md."""

import dataclasses
import re
import sys
import tomllib
from pathlib import Path

import pytest

from forerun import LLM, ModelError
from forerun.models import Attention, Decoder, Mlp, loader, register
from test_oracle import tiny_errors
from tiny_models import write_tiny

GUIDE = (Path(__file__).parents[1] / "docs" / "families.md").read_text()
MODULE, REGISTRATION = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
[PYPROJECT] = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
ENTRY_POINTS = tomllib.loads(PYPROJECT)["project"]["entry-points"]


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    return write_tiny("seed_oss", tmp_path_factory.mktemp("seed"), head_dim=32)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder on the path that holds the guide's module. Nothing outlives the test."""
    monkeypatch.setattr(loader, "_families", dict(loader._families))
    (tmp_path / "forerun_seed.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("forerun_seed", None)


def install(site, groups=ENTRY_POINTS):
    info = site / "forerun_seed-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: forerun-seed\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in groups.items()
        )
    )


def test_a_registered_family(seed):
    with pytest.raises(ModelError, match="'SeedOssForCausalLM' is not supported"):
        LLM(seed)
    exec(REGISTRATION, {})
    assert tiny_errors(seed).max() < 1e-3


def test_an_installed_family(seed, site):
    install(site)
    assert tiny_errors(seed).max() < 1e-3


def test_the_command_finds_an_installed_family(seed, site, forerun):
    install(site)
    ran = forerun("generate", seed, "Hello", "--max-tokens", 4)
    assert ran.status == 0, ran.err


def test_register_replaces_a_built_in_family(tiny):
    register("LlamaForCausalLM", lambda settings: settings.require(False, "replaced"))
    with pytest.raises(ModelError, match="replaced"):
        LLM(tiny)


def test_a_broken_package_spoils_only_its_own_family(seed, tiny, site):
    (site / "forerun_seed.py").write_text("raise RuntimeError('two\\nlines')")
    targets = dict.fromkeys(["SeedOssForCausalLM", "LlamaForCausalLM"], "forerun_seed:seed_oss")
    install(site, {"forerun.models": targets})
    LLM(tiny)
    with pytest.raises(ModelError, match=r"forerun_seed:seed_oss.*RuntimeError: two lines"):
        LLM(seed)


def test_a_refusal_lists_the_outside_families(seed, site):
    install(site, {"forerun.models": {"Installed": "forerun_seed:seed_oss"}})
    register("Registered", print)
    with pytest.raises(ModelError, match=r"beside Installed, Registered, and docs/families.md"):
        LLM(seed)


def test_a_subclass_with_its_own_pass_and_cache(tiny):
    class Deeper(Decoder):
        def declare(self, weights):
            super().declare(weights)
            self.layers = ()

        def forward(self, ops, cache, **options):
            spare = ops.linear(ops.embed(self.embedding), self.output)
            ops.attention(spare, cache, self.depth, 1.0)
            return super().forward(ops, cache, **options)

    def family(settings):
        model = Deeper(settings, Attention(), lambda _: Mlp(settings.integer("intermediate_size")))
        model.cache_shape = dataclasses.replace(model.cache_shape, layers=model.depth + 1)
        return model

    register("LlamaForCausalLM", family)
    assert tiny_errors(tiny).max() < 1e-3
