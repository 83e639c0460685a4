"""Checks each link of a recovery on this node, and changes nothing."""
