"""Batches of environments behind one interface: envpool's, Gymnasium's, and a test of memory."""
