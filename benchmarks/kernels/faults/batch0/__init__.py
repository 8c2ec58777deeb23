"""Written beside the judge and the cases, which they helped to shape."""
