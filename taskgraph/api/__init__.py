"""What users hold: schedulers, scopes, events, streams, graphs and plans."""
