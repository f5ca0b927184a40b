"""Every format that a run stores, and the rules for writing it safely."""
