"""Runs the engine: its thread, host steps, waiters, and the tables of what the engine must not hold."""
