"""Creates embedding tables, and looks up and updates their rows."""
