"""Every decision, as pure functions of state, event and time. No I/O happens here."""
