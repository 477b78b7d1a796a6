"""What else is known of a spike: who was hit, their rows, what was logged and what changed."""
