"""The prefix cache's second tier: files that outlive the engine. See docs/prefix-cache.md."""
