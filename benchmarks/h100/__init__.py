"""Counts what a step would cost on an H100, from programs that are compiled without one."""
