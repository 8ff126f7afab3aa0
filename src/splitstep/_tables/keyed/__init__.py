"""Keyed tables. To the store and to update rules, one is a table that grows, whose rows are *slots*.

| Module | Its job |
|---|---|
| `table` | `KeyedTable`: each key's slot, count and age |
| `access` | Reads, commits and loads by key, on a store |
| `start` | What a key's row starts as |
| `memory` | Room to grow, and the error when there is none |
"""
