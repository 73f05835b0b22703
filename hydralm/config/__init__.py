"""A run's settings: their schema, their way in from the command line, and their defaults by device."""
