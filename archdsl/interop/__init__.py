"""To and from other tools: import, export and model hubs."""
