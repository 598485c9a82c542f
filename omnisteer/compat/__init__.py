"""Every private name of transformers, torch, accelerate and PEFT. tests/compat holds each one's contract."""
