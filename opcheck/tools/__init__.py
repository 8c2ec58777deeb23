"""What users do beside a run: explore, shrink, write repro scripts, bench and self-test."""
