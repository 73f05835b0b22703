"""Where release 0.1 kept `StreamsConfig`, and so where its pickles look for it."""

from hydralm.model.config import StreamsConfig

__all__ = ["StreamsConfig"]
