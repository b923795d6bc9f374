# The trigger's threshold. `graphmarl report` shows the decisions that each value saves.
algorithm: event-q
env: formation
search:
  seeds: 3
  space:
    trigger_sigma: [0.01, 0.02, 0.05, 0.1, 0.2]
