"""The helpers that scripts hold. They are copied as text, and never imported.

A name that is only declared comes from the script itself, or from its library's module here.
"""
