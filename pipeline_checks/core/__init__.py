"""What every other layer shares: findings, the table of faults, and text for people."""
