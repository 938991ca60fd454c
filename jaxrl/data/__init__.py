"""From rows in a file to prompts, and from episodes to packs."""
