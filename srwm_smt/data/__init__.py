"""Readers and generators of sequences. They run on the host and know no training method."""
