# A high arrival rate, with few resource units per vehicle.
algorithm: sra-qmix
env: vehicular-cloud
env_config:
  arrival_rate: 2
  alpha: 0.5
