"""For jobs that have checkpoint code of their own."""
