"""The cache of packed weights, which a later start maps instead of packing them again."""
