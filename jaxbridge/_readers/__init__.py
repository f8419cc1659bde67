"""Read draws from the containers that samplers return."""
