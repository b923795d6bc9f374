"""Actors, critics, mixers and encoders. Only the actor is part of a saved policy.

- `actor`: the `Actor` base class. `q_actors` and `policy_actor` hold its subclasses.
- `agent_network`: an agent's encoder, GRU, communication block and head.
- `communication`: the `Communication` base class and the built-in blocks.
- `mixers`: the `Mixer` base class, VDN's and QMIX's mixers, and how to add one.
- `encoder`: the `Encoder` base class.
- `critics`: state-value and action-value critics.
- `options`: the network options that all algorithms share.
- `layers`, `image_encoder`, `recurrent`, `table`: MLP, CNN, GRU and Q-table.
- `distributions`, `dither`, `trigger`: action sampling, repeatable noise, event-triggered control.
- `running_mean_std`, `weight_average`: input normalization and Polyak averaging.

Shapes use T for time steps, B for the batch, N for agents, A for actions, and M for the size of
the hidden state.
"""
