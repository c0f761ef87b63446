"""Networks, actors, exploration modules and distributions."""
