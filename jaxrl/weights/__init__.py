"""Reads and writes models in Hugging Face, Orbax and FastDeploy form."""
