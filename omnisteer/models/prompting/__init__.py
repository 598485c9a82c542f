"""How a processor writes prompts and replies, learned from its behaviour."""
