# Eight signals in Cologne, in the morning rush hour.
algorithm: gcrl-mha
env: signals
env_config:
  network: cologne8
