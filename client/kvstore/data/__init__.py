"""What users pass to a call, checked and brought to one form."""
