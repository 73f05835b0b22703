"""Sublayer bodies: plain modules from [batch, seq, width] to the same shape."""
