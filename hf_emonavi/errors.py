"""The error that commands report as one message, with no traceback."""


class UserError(Exception):
    """A problem that the user can fix, described by a message that names its cause."""


def require_at_least(lowest: float, **values: float | None) -> None:
    """Refuse any of the named settings that is given and too low."""
    for name, value in values.items():
        if value is not None and not value >= lowest:
            raise UserError(f"--{name} must be at least {lowest}; got {value}.")
