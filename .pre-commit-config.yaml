# The tools come from the environment in use, so they are the ones that .ci/run installs.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff check, entry: ruff check --fix, language: system, types: [python] }
      - { id: format, name: ruff format, entry: ruff format, language: system, types: [python] }
      - id: layers
        name: import-linter
        entry: lint-imports --no-cache
        language: system
        files: ^src/
        pass_filenames: false
