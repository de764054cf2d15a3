"""A provider whose instances are Node objects with no machine behind them."""
