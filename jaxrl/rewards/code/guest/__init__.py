"""Holds what runs inside a sandbox. There `start.py` is the script, and only this folder of jaxrl can be imported."""
