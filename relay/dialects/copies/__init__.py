"""What a copy of a session keeps of each turn. It knows the frames of every dialect, and does no I/O."""
