from rllib_graphmarl.cli.tables import print_table


def test_wide_table_keeps_every_digit(capsys):
    print_table("Points", ["learning_rate"] * 12, [["0.0012345"] * 12], numeric=True)
    output = capsys.readouterr().out
    assert (output.count("0.0012345"), output.count("learning_rate")) == (12, 12)
    assert max(map(len, output.splitlines())) < 250
