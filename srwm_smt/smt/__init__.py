"""Supervised Memory Training and DAgger Memory Training (Kumar and Isola, 2026).

Axis letters: B batch, T time, K tokens in a memory, D width.
"""
