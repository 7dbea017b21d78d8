"""What each request may change, as pure functions from a state to its changes."""
