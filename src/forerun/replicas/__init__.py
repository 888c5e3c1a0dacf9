"""Several engines behind one frontend, on Ray Serve."""
