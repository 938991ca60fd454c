"""Models on disk, in Hugging Face and Orbax form."""
