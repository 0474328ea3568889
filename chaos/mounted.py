"""A replica inside a plain Starlette app, run as a script: `mounted.py PORT`.

It has no direct writes to sockets, so every frame goes through its reader's queue. It has no drain either.
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import relay

app = Starlette(routes=[Mount("/", relay.create_app())])
# Without a timeout, uvicorn would wait for ever for the streams to end.
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False, timeout_graceful_shutdown=1)
