"""`opcheck expect`: writes the known issues that a run calls for."""
