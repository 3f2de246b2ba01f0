"""Records of what ran, and their analysis."""
