"""The stages of `prepare`: option parsing, audio and video loading, and the processor call."""
