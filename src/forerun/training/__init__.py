"""Makes a draft head from a model's own replies. docs/internals/training.md gives the recipe."""
