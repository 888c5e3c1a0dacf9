"""Block drafters, which guess many tokens in one pass: DFlash, DFlash2 and DSpark."""
