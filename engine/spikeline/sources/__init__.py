"""Connectors, and the operations on the sources that use them."""
