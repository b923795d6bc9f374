import networkx as nx
import numpy as np
import pytest
from helpers import make_collector

from rllib_graphmarl import UserError, make_env
from rllib_graphmarl.env_runners.rollout_policy import RolloutPolicy
from rllib_graphmarl.envs.networking.topology import generate_topology, read_topology

LINE = "a b 2\nb c\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="my net.txt", **style):
        (tmp_path / name).write_text(text, **{"encoding": "utf-8"} | style)
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("seed", range(5))
def test_generated_topology_is_simple_connected_and_regular(seed):
    graph = generate_topology(20, seed)
    assert nx.is_connected(graph)
    assert nx.number_of_selfloops(graph) == 0
    assert {degree for _, degree in graph.degree} == {3}


def test_packet_delivery_matches_hand_computed_steps(write_file):
    env = make_env("routing", graph_file=write_file(LINE), num_packets=2)
    env.reset(seed=0)
    env.team_env.router[0], env.team_env.target[0], env.team_env.size[0] = 0, 2, 0.6

    def step(*actions):
        _, rewards, _, _, infos = env.step(dict(zip(env.agents, actions, strict=True)))
        return list(rewards.values()), infos["packet_0"]

    rewards, info = step(1, 1)
    assert rewards == pytest.approx([0, -0.2])  # The link has capacity for only one.
    assert info["action_mask"].tolist() == [1, 0, 0]
    assert step(0, 1)[0] == pytest.approx([0, -0.2])
    rewards, info = step(0, 1)  # The first leaves the link, and the second enters.
    assert (rewards, info["action_mask"].tolist()) == ([0, 0], [1, 1, 1])
    rewards, info = step(2, 0)
    assert (rewards, info["new_life"]) == ([10, 0], True)
    assert env.team_env.totals[0, :2].tolist() == [1, 4]


def test_link_load_equals_its_packet_sizes_within_bandwidth():
    collector = make_collector("routing", 4, num_packets=60, max_cycles=70)
    env = collector.env
    for _ in range(200):
        collector.collect(1, [])
        for env_index in range(4):
            on_link = env.steps_left[env_index] > 0
            expected_load = np.bincount(
                env.link[env_index, on_link], env.size[env_index, on_link], 30
            )
            np.testing.assert_allclose(env.load[env_index], expected_load, atol=1e-9)
            assert expected_load.max() <= 1
            assert (env.router[env_index] != env.target[env_index]).all()


def test_neighbors_are_at_the_same_or_an_adjacent_router():
    env = make_env("routing")
    infos, routers = (
        env.reset(seed=0)[1],
        dict(zip(env.agents, env.team_env.router[0], strict=True)),
    )
    graph = generate_topology(20, 0)
    for packet, router in routers.items():
        expected = {
            other
            for other, other_router in routers.items()
            if other_router == router or other_router in graph[router]
        }
        assert set(infos[packet]["neighbors"]) == expected - {packet}


def test_shortest_path_script_minimizes_steps(write_file):
    ring = write_file("a b 9\nb c 1\na d 1\nd e 1\ne c 9\n")
    collector = make_collector("routing", graph_file=ring, num_packets=1, max_cycles=3000)
    # From a to c: 10 steps and 1 through b, but 2, 2 and 1 through d and e.
    assert collector.env.adjacent[0, collector.env.next_hop[0, 2] - 1] == 3
    random_throughput = collector.run_episodes([0])[0].measures[0]
    collector.policies = {"default_policy": RolloutPolicy(collector.env.scripts()["shortest-path"])}
    assert collector.run_episodes([0])[0].measures[0] > 2 * random_throughput


@pytest.mark.parametrize(
    ("text", "style"),
    [
        (LINE, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ('Source,Target,Length\n"a", "b", 2.0\n\n# links\nb,c,\n', {}),
        ("length,note,to,from\n2E+00,x,b,a\n,,,\n1,y,c,b\n", {}),
        ("Köln Süd;b;2\nb;c;1\nc;b;1", {}),
        ("a\tb\t2\nb\tc  # short\n", {}),
    ],
)
def test_topology_file_formats_give_the_same_graph(write_file, text, style):
    assert list(read_topology(write_file(text, **style)).edges(data="length")) == [
        (0, 1, 2),
        (1, 2, 1),
    ]


def test_graphml_file_is_read_with_lengths(tmp_path):
    nx.write_graphml(nx.Graph([("a", "b", {"length": 2}), ("b", "c")]), tmp_path / "n.graphml")
    assert list(read_topology(tmp_path / "n.graphml").edges(data="length")) == [
        (0, 1, 2),
        (1, 2, 1),
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("n.txt", "a b\nc\n", "line 2 is not"),
        ("n.txt", "a b 1.5\n", "length in line 1 is '1.5'"),
        ("n.txt", "a b\nb b\n", "line 2 links 'b' to itself"),
        ("n.txt", "a b 1\nb a 2\n", "line 2 gives a second length"),
        ("n.txt", "a b\nc d\n", "no path leads from 'a' to 'c'"),
        ("n.txt", "Hub a\nhub b\n", "'Hub' and 'hub' differ only in case"),
        ("n.txt", "a,b\n,b,2\n", "line 2 is not"),
        ("n.txt", "from,to,weight\na,b,2\n", "none is named `length`"),
        ("n.txt", "", "2 to 256 routers, not 0"),
        ("n.graphml", "<graphml><graph>", "no element found"),
    ],
)
def test_invalid_topology_error_names_the_file_and_cause(write_file, name, text, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        make_env("routing", graph_file=write_file(text, name))


def test_missing_topology_error_names_the_file():
    with pytest.raises(UserError, match=r"graph_file: there is no file .*absent\.txt"):
        make_env("routing", graph_file="absent.txt")
