"""A stdio MCP server with one tool, `answer`."""

import json
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "oracle", "version": "1"},
    },
    "ping": {},
    "tools/list": {"tools": [{"name": "answer", "inputSchema": {"type": "object", "properties": {}}}]},
    "tools/call": {"content": [{"type": "text", "text": "forty-two"}]},
}

for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        result = RESULTS.get(request["method"])
        outcome = {"error": {"code": -32601, "message": "unknown"}} if result is None else {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
