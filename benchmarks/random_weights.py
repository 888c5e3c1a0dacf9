"""Writes a copy of a model with random weights: a draft model that is never right."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from forerun.models.source import locate

WEIGHTS = "model.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one whose weights are in a single file")
    parser.add_argument("folder", type=Path, help="a new folder for the copy")
    args = parser.parse_args()

    files = locate(args.model, None)
    args.folder.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(str(files.find(name)), args.folder / name)
    with safe_open(str(files.find(WEIGHTS)), "numpy") as stored:
        names = stored.keys()
        shapes = {name: stored.get_slice(name).get_shape() for name in names}
    generator = np.random.default_rng(0)
    tensors = {
        name: generator.normal("norm" in name, 0.04, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(tensors, args.folder / WEIGHTS)


if __name__ == "__main__":
    main()
