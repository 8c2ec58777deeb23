"""Writes scripts that show a failure without opcheck.

`planning` turns a failure into a `spec` and its data. In the backend's process, `rendering` fills
the `templates` from that. `saving` tries the script, and keeps it if it shows the fault.
"""
