"""Where state rests (device, host or disk), and how it is brought to the update. It never changes the algorithm."""
