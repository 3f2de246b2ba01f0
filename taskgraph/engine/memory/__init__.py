"""Device memory: the blocks that are held, what they hold, and whose turn it is to get more."""
