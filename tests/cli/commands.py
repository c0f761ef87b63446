"""Short commands, and what they print."""

from rlrs.cli import main
from tests.recipes.short import short_options


def command(algorithm="dqn", env="CartPole-v1", **options):
    words = ["train", algorithm, env]
    for name, value in (short_options(algorithm) | options).items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def quick(*args, **options):
    """A command for the folder ``run`` that records nothing, which is quicker for a few updates."""
    return [*command(*args, folder="run", **options), "--no-progress", "--no-capture"]


def one_line(words, status, capsys):
    """The line with which a command fails."""
    capsys.readouterr()
    assert main(words) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rlrs: ")
    return line
