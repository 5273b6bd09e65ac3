"""What lies behind the strategies for Lightning and MMEngine."""
