"""The engine behind other libraries' interfaces."""
