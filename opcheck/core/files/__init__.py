"""The files that opcheck stores and reads: results, timings, finds, and those that users edit."""
