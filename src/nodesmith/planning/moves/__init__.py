"""The move, and the pods that moves have on their way."""
