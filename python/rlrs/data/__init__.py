"""Replay buffers and specs."""
