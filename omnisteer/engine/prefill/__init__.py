"""Prefills prompts, and shares their common prefixes."""
