"""How long a test waits for another process, in seconds. Only a failing test waits so long."""

DEADLINE = 120
