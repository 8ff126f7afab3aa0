"""Keeps track of who is in a group: joining it, noticing a lost worker, and leaving together.

| Module | Its job |
|---|---|
| `rendezvous` | Tells a newcomer where the group's rendezvous server is, from `init_method` |
| `joining` | `RendezvousServer`, which admits newcomers, and a newcomer's join request |
| `group` | The members, their loss, and the barrier at shutdown |
| `peer` | One other member, and the connections to it |
"""
