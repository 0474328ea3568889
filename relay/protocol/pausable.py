"""Long computations that can pause.

A chat may have any length, and a pure function over all of it would hold the event loop. So such a function
is a generator that yields between small steps and returns its result. `relay.pacing` runs it.
"""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")

Pausable = Generator[None, None, _Result]
