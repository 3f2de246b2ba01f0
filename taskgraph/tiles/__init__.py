"""Whole arrays in tiles: where each lies, and the nodes that read and write it."""
