"""Measurements. Run each as a module from the project's root."""
