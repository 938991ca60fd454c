"""Saves, resumes and exports a run."""
