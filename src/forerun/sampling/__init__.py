"""From logits to tokens: what each draw obeys, and the walk that verifies a draft."""
