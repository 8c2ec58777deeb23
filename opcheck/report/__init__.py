"""Known issues, the results file, the closing summary and the HTML page."""
