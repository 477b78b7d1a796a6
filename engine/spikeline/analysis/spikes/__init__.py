"""Whether errors rose, and from when to when."""
