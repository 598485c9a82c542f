"""`wrap` and `BiasMitigationProcessor`."""
