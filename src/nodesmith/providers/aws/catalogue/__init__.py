"""EC2's instance types, sizes and prices, as a catalogue for each class."""
