"""What answers a benchmark's samples: a local engine or a served model."""
