"""What a check found, and how it is shown."""

import shutil
import textwrap
from typing import NamedTuple

OK, NOTE, FAULT = "ok", "note", "FAULT"


class Finding(NamedTuple):
    status: str
    subject: str
    text: str  # of a fault: the cause, then the fix

    def line(self, subject_width: int) -> str:
        head = f"  {self.status:<6} {self.subject:<{subject_width}}  "
        width = max(len(head) + 40, min(shutil.get_terminal_size((120, 0)).columns, 120))
        lines = textwrap.wrap(self.text, width - len(head), break_long_words=False, break_on_hyphens=False)
        return head + f"\n{' ' * len(head)}".join(lines)
