"""Loads the plugin where the package is not installed. The hooks themselves ship in the plugin."""

pytest_plugins = ["opcheck.plugin"]
