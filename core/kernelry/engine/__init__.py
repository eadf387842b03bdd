"""Storage, backends, the registry and dispatch. Knows no op, no graph and no gradient."""
