# The densest of the three crossroads.
algorithm: gcrl-eda
env: crossroads
env_config:
  num_vehicles: 40
