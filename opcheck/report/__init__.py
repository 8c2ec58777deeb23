"""Reads results files, gives the verdict on them, and writes the page, JUnit and Markdown."""
