"""The error that commands show without a traceback."""

__all__ = ["UserError"]


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""
