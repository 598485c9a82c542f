"""What the engine must know about a model, and how one is loaded. Nothing here knows a method."""
