"""Process start-up, the device mesh and the sharding rules."""
