"""Numbers that Python and Lua share, such as the sizes by which readers page through a log."""

MOST_ARGUMENTS = 3900
"""The most arguments of one command. ElastiCache Serverless takes 3,999."""

TOMBSTONE_MS = 7 * 86_400_000
"""How long a deleted session's id is refused."""

STAGED_BYTES, STAGED_FRAMES = 2 * 1024 * 1024, 2000
"""A write with more than either is staged (see log/staging.py). No script takes on more frames at a time."""

PAGE_BYTES = 256 * 1024
"""A page has this much of small frames at most, and as much of large ones."""
SMALL_PAGE_BYTES = 16 * 1024
"""A reader's first page, and each page while memory is short."""
LARGE_BYTES = 8 * 1024
"""A larger frame is listed in the session's state. Storage format 1 fixes this."""
SHARED_BYTES = 64 * 1024
"""A larger frame is a page of its own, which is fetched once for all who read it at the time."""
ENTRY_BYTES = 40
"""What an entry counts for besides its frame."""
