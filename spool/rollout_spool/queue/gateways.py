"""What a gateway keeps for its own restart: the files in gateways/<name>/. No worker reads them.

    gateway.lock    locked by the process that runs it
    gateway.json    its weights, its port and the digests of its keys
    <id>.session    the digest of an open session's key, and then a line for each of its calls

The folder is a lease, which the gateway stamps while it runs.
"""

import re

LOCK_FILE = "gateway.lock"
STATE_FILE = "gateway.json"
SESSION_FILE = re.compile(r"([0-9a-f]{16})\.session")


def is_own_file(name: str) -> bool:
    return name in (LOCK_FILE, STATE_FILE) or SESSION_FILE.fullmatch(name) is not None
