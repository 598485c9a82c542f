"""The steps of `load` that depend on how a checkpoint is published."""
