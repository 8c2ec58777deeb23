"""`opcheck explore`: a random search for failures."""
