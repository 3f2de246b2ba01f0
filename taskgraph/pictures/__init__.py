"""Draws pictures and tables of plain data. It knows nothing of traces, graphs or plans."""
