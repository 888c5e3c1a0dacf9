"""Plain against speculative decoding, on the user's machine."""
