name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # It also runs the kernels' tests on each wheel, as pyproject.toml says.
      - run: pip install cibuildwheel && cibuildwheel --output-dir wheels
      - name: Check the backend, and generate with a real model
        run: |
          pip install wheels/*-cp313-*.whl
          forerun check-backend cpu
          forerun generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantization int8 --max-tokens 32
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: wheels/*.whl
