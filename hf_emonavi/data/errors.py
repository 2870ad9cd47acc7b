"""The error that commands report as one message, with no traceback."""


class UserError(Exception):
    """A problem that the user can fix, described by a message that names its cause."""
