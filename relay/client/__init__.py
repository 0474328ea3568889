"""The reading side, and what all callers of a relay share."""
