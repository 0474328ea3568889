"""Whole sessions at a time: loading a copy or an import, and finding or erasing all under a prefix."""
