"""Host arrays: what callers may hand in, where its bytes lie, and which arrays overlap."""
