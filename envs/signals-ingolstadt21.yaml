# 21 heterogeneous signals in Ingolstadt, in the afternoon.
algorithm: gcrl-mha
env: signals
env_config:
  network: ingolstadt21
