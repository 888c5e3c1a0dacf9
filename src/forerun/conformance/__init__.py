"""What a backend must pass: each operation against its slow reference, and then exactness."""
