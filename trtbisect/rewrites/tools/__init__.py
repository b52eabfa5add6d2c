"""What the rewrites share."""
