"""The options that commands share, and the two styles in which flags are parsed."""
