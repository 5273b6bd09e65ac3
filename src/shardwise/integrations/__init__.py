"""Ways in for scripts that never call `initialize` themselves. The core imports nothing from here."""
