"""The pytest modules that users run: `pytest --pyargs opcheck.suites`."""
