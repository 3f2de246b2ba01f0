"""Device memory: what its blocks hold, and whose turn it is to get more."""
