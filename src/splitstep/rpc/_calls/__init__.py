"""Makes and serves calls, and keeps remote references alive.

| Module | Its job |
|---|---|
| `caller` | Sends requests, matches replies, and ends calls that get none |
| `callee` | Runs requests and sends their replies |
| `codec` | Packs a value, its RRefs and its context into a frame |
| `references` | An agent's owned values and forks, and the messages that count them |
| `ref_counter` | The reference-counting protocol, as a state machine with no I/O |
| `faults` | The test backend's seeded delays, drops and duplicates |
"""
