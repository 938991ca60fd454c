"""Reads rows from files, from the Hub and from Python."""
