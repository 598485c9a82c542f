"""Rule-based readers of replies: the default judge and the choice parser."""
