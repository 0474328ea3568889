"""The rules, with no I/O: offsets, frames, turns, the cursor check and the two dialects."""
