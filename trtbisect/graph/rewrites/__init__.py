"""Rewrites that compute the same results with other nodes. Each changes only the nodes whose keys it is given."""
