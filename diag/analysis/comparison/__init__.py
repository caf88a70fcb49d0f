"""Verdicts, their causes, and the statistics behind them."""
