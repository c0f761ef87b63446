"""The commands and their arguments. torch is imported only by those that need it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rlrs import __version__

ALGORITHMS = ("dqn", "sac", "td3", "ddpg", "ppo")


def _whole_number(word: str) -> int:
    from rlrs.recipes._options import whole_number

    try:
        return whole_number(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be {error}") from None


def _name(word: str) -> str:
    return word.lower().replace("-", "_")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("rlrs", description="Train agents, run programs, look into tables.")
    parser.add_argument("--version", action="version", version=f"rlrs {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    train = command("train", "Train an agent, as in: rlrs train dqn CartPole-v1 --actors 2")
    train.add_argument("algorithm", type=str.lower, choices=ALGORITHMS, help="run a copy as: python FILE ENV")
    train.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="ENV [OPTIONS]",
        help="rlrs train ALGORITHM --help lists the options",
    )

    play = command("eval", "Play a run's saved policy, and print its return.")
    play.add_argument("run", type=Path, help="the run's folder")
    play.add_argument("--episodes", type=_whole_number, help="how many (default: the run's final_episodes)")
    play.add_argument("--seed", type=_whole_number, default=0, help="seeds the episodes (default: 0)")
    play.add_argument("--device", type=str.lower, default="cpu", help="where the policy runs (default: cpu)")
    play.add_argument("--no-capture", dest="capture", action="store_false", help="run the policy in Python")
    play.add_argument("--env", help="the environment, whose module is imported (default: the run's)")
    play.add_argument("--video", type=Path, help="film the first episode into this .gif or .mp4")

    export = command("export", "Write a run's policy with torch.export, to be loaded with torch alone.")
    export.add_argument("run", type=Path, help="the run's folder")
    export.add_argument("output", type=Path, help="the file to write, such as policy.pt2")
    export.add_argument("--env", help="the environment, whose module is imported (default: the run's)")
    for each in (play, export):
        each.add_argument("--last", action="store_true", help="take the last policy, rather than the best")

    plot = command("plot", "Draw learning curves, one for each set of seeds, and print the final table.")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
    plot.add_argument("-o", "--output", type=Path, help="a .png, .pdf or .svg file (default: curves.png)")
    plot.add_argument(
        "--x", type=_name, choices=("frames", "seconds"), default="frames", help="(default: frames)"
    )
    plot.add_argument(
        "--y", default="return", help="a column of metrics.csv: return (default), train_return, ..."
    )
    plot.add_argument(
        "--statistic",
        type=_name,
        choices=("mean", "iqm"),
        default="mean",
        help="iqm is the interquartile mean",
    )
    plot.add_argument(
        "--ignore",
        type=_name,
        nargs="+",
        action="extend",
        default=[],
        metavar="SETTING",
        help="may differ within a curve",
    )

    run = command("run", "Run a Python program, serving its imports of torchrl from rlrs.")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS]", help="as after `python`")

    inspect = command("inspect", "Print a table's fields, rows, bytes, priorities and live writers.")
    verify = command("verify", "Check every row of a table. The exit status is 1 on damage.")
    for table in (inspect, verify):
        table.add_argument("directory", type=Path, help="the table's, such as RUN/replay")
    for each in (play, plot, inspect, verify):
        each.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default the one in ``sys.argv``, and return its exit status."""
    given = _parser().parse_args(argv)
    try:
        if given.command == "run":
            from rlrs.cli import _scripts

            return _scripts.run(given.is_module, given.words)
        if given.command == "plot":
            from rlrs.cli import _plot

            return _plot.plot(given)
        if given.command in ("inspect", "verify"):
            from rlrs.cli import _tables

            return getattr(_tables, given.command)(given.directory, given.json)
        from rlrs.cli import _runs

        if given.command == "train":
            return _runs.train(given.algorithm, given.arguments)
        if given.command == "export":
            return _runs.export(given)
        return _runs.play(given)
    except KeyboardInterrupt:
        print("rlrs: Interrupted.", file=sys.stderr)
        return 130
