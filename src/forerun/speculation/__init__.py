"""Drafters guess, the tree merges their guesses, and the planner keeps those that pay."""
