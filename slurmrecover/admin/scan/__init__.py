"""Reads saved logs, and tells what the daemon would have made of them."""
