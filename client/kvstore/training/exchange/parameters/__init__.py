"""What the exchange records for each parameter: its key, group, transfer and read guard."""
