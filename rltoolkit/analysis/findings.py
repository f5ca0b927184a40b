"""What a check found, and how it is shown."""

import shutil
import textwrap
from typing import NamedTuple

OK, NOTE, FAULT = "ok", "note", "FAULT"


class Finding(NamedTuple):
    """The result of one check.

    Attributes:
        status: `ok`, `note` for something worth knowing, or `FAULT` for something that must be fixed.
        subject: What was checked, such as `seeding`.
        text: What was found. For a fault, the cause and then the fix.
    """

    status: str
    subject: str
    text: str

    @property
    def is_fault(self) -> bool:
        """Whether it must be fixed."""
        return self.status == FAULT

    def as_text(self, subject_width: int) -> str:
        """As a row of a table, wrapped to the width of the terminal."""
        head = f"  {self.status:<6} {self.subject:<{subject_width}}  "
        width = max(len(head) + 40, min(shutil.get_terminal_size((120, 0)).columns, 120))
        lines = textwrap.wrap(self.text, width - len(head), break_long_words=False, break_on_hyphens=False)
        return head + f"\n{' ' * len(head)}".join(lines)
