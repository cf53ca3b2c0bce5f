"""Drawing noise and partners, and averaging a network over the draws."""
