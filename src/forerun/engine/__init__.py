"""The step, and the requests that it serves."""
