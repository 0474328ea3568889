"""A stdio agent that plays a script. Its argument is a JSON file of steps.

A step is {"read": true} (wait for a line), {"say": frame}, {"raw": text}, {"stderr": text}, {"echo": true}
(copy input to output until it ends) or {"exit": code}. At the script's end it waits for its input to end.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    for step in json.loads(Path(sys.argv[1]).read_text()):
        [(kind, value)] = step.items()
        if kind == "read":
            source.readline()
        elif kind == "say":
            sink.write(json.dumps(value).encode() + b"\n")
        elif kind == "raw":
            sink.write(value.encode("latin-1"))
        elif kind == "stderr":
            print(value, file=sys.stderr, flush=True)
        elif kind == "echo":
            while data := source.read1():
                sink.write(data)
                sink.flush()
        else:
            sys.exit(value)
        sink.flush()
    source.read()
