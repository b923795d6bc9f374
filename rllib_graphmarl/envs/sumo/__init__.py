"""Tasks on the SUMO traffic simulator."""
