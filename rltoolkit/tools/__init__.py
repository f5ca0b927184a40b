"""The work behind the commands other than `train`. Its interface is the command line."""

__all__: list[str] = []
