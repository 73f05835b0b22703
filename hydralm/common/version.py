"""The release. Runs, exports and sweep jobs record it."""

__version__ = "0.2.0"
