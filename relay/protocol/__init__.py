"""The rules, with no I/O: offsets, frames, turns, the cursor check, reading and the conversation."""
