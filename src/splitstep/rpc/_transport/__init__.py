"""Moves frames between two processes, over authenticated sockets and shared memory. It knows of no group.

| Module | Its job |
|---|---|
| `network` | Listens and dials |
| `handshake` | Finds the job's secret, and proves it on each connection |
| `channel` | Sends and receives frames |
| `stream` | Reads and writes bytes, with deadlines and optional TLS |
| `memory` | Pools the shared and private blocks that hold large messages |
"""
