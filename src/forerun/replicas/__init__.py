"""Several engines behind one front, on Ray Serve."""
