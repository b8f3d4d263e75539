"""The command line: arguments in, exit status out. It imports nothing heavy, so `--help` is quick."""

import argparse
import codecs
import contextlib
import importlib
import io
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from lab.core.errors import RunError, SpecError, SpecWarning, describe_with_place, suggest
from lab.core.waiting import importing

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130

_WRITING = ("set", "data_dir")
_PICKING = (*_WRITING, "trial", "session", "which")
MODES = {
    "dev": ("training", _WRITING),
    **dict.fromkeys(("train", "search", "study"), ("training", (*_WRITING, "ray_address", "run_dir", "edited_code"))),
    "resume": ("training", (*_WRITING, "ray_address", "edited_code", "trial")),
    "check": ("checking", _WRITING),
    "enjoy": ("playing", (*_PICKING, "episodes", "format", "seed")),
    "record": ("playing", (*_PICKING, "episodes", "format", "baseline")),
    "eval": ("playing", (*_PICKING, "episodes")),
    "export": ("playing", (*_PICKING, "format")),
    "report": ("reporting", ("data_dir", "label", "math")),
    "compare": ("reporting", (*_WRITING, "label", "math")),
    "runs": ("inventory", _WRITING),
    "stop": ("inventory", ("data_dir",)),
    "clean": ("inventory", ("data_dir", "dry_run")),
    "list": ("listing", ()),
    "doctor": ("doctor", ()),
}
"""Each mode's module, whose `<mode>_mode(targets, arguments)` says whether all went well, and its options."""
_MODES_HELP = """modes:
  SPEC_FILE [SPEC_NAME] dev      one short session, with diagnostics
  SPEC_FILE [SPEC_NAME] train    one trial of meta.max_session sessions
  SPEC_FILE [SPEC_NAME] search   trials drawn from the spec's search block, on Ray Tune
  SPEC_FILE [SPEC_NAME] study    every variant on every env, and one report with the tables
  SPEC_FILE [SPEC_NAME] check    validate and build; with no name, every spec in the file
  SPEC_FILE [SPEC_NAME] enjoy    play the best policy of that spec's newest run
  RUN_DIR enjoy                  play a saved policy: in a window, or into a video
  RUN_DIR eval                   score a saved policy
  RUN_DIR record                 play a saved policy into a dataset, for agent.demos
  RUN_DIR resume                 continue a run, or add frames, seeds, trials or variants
  RUN_DIR/t3 resume              take one trial of a search further, as a new run
  RUN_DIR stop                   make a live run checkpoint and end
  RUN_DIR... clean               remove the checkpoints of finished runs
  RUN_DIR report                 redraw the report
  RUN_DIR export                 write a policy that runs without this package
  RUN_DIR RUN_DIR... compare     one report over several runs, or trials as RUN_DIR/t3
  doctor                         try this machine's fast paths, and time them
  runs                           the runs under --data-dir; -s filters them
  [COMPONENT | FILE.py] list     the components, their options, and the shipped specs

SPEC_FILE is a JSON or YAML file, or the name of a shipped spec. An env will do in its place:
a Gymnasium id, module:Class or file.py:Class. Try: %(prog)s CartPole-v1 train
The last line on stdout is the path of what was written.
Exit status: 0 done, 1 failed, 2 bad spec or usage, 130 interrupted and resumable."""


def main(argv: Sequence[str] | None = None) -> int:
    codecs.register_error("lab.escape", _escaped)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Python already escapes on stderr
        sys.stdout.reconfigure(errors="lab.escape")
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.words:
        parser.print_help(sys.stderr)
        return BAD_USAGE
    with warnings.catch_warnings():
        warnings.showwarning = partial(_show_warning, set())
        warnings.simplefilter("default", SpecWarning)
        try:
            _check_usage(arguments)
            return DONE if _carry_out(arguments) else FAILED
        except KeyboardInterrupt as interrupt:
            if path := getattr(interrupt, "path", None):
                print(f"Interrupted. To go on: {_command()} {_quoted(str(path))} resume", file=sys.stderr)
                print(path)
            return INTERRUPTED
        except BrokenPipeError:  # as in `list | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return DONE
        except (SpecError, RunError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_USAGE if isinstance(error, SpecError) else FAILED
        except SystemExit as error:  # its status, perhaps 0, would pass for the lab's
            print(f"error: the program was ended from inside: {describe_with_place(error)}", file=sys.stderr)
            return FAILED


def run() -> int:
    """`main` as a program, which does not wait for threads or processes that an env has left running."""
    status = main()
    if multiprocessing.active_children() or sum(not thread.daemon for thread in threading.enumerate()) > 1:
        for child in multiprocessing.active_children():
            child.kill()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _check_usage(arguments: argparse.Namespace) -> None:
    """SLM Lab's forms, a mode with an @ or a job file alone, are checked once they have been translated."""
    *targets, mode = arguments.words
    if mode in MODES:
        for option, value in vars(arguments).items():
            if value is not None and option not in ("words", *MODES[mode][1]):
                raise SpecError(f"--{option.replace('_', '-')} has no effect in {mode} mode. Remove it.")
    elif "@" not in mode and (targets or not os.path.isfile(mode)):  # noqa: PTH113 (never raises)
        early = next((word for word in targets if word in MODES), None)
        if early and "=" in mode:
            raise SpecError(f"{mode}: to set a key, put -s before it.")
        if early:
            raise SpecError(f"the mode comes last: put {early!r} after the other arguments.")
        example = "" if targets else f" To train a spec: {mode} train"
        raise SpecError(f"unknown mode {mode!r}. {suggest(mode, MODES)}{example}")


def _carry_out(arguments: argparse.Namespace) -> bool:
    *targets, mode = arguments.words
    if mode in MODES:
        with _loading_ray(mode, arguments.ray_address):
            with importing(for_good=True):
                module = importlib.import_module(f"lab.cli.{MODES[mode][0]}")
            return bool(getattr(module, f"{mode}_mode")(targets, arguments))
    from lab.cli.slm_forms import translated

    commands = translated(arguments)
    for command in commands:
        _check_usage(command)
    return all(list(map(_carry_out, commands)))  # a failure stops no other


def _loading_ray(mode: str, address: str | None) -> contextlib.AbstractContextManager[None]:
    if MODES[mode][0] != "training":
        return contextlib.nullcontext()
    from lab.search.own_ray import loading_ray

    return loading_ray(mode, address)


def session(text: str) -> int | str:
    """It has no underscore because argparse quotes its name: "invalid session value"."""
    return text if text == "all" else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s TARGET... MODE [options]",
        description="Lockstep Lab: deep reinforcement learning experiments from a spec.",
        epilog=_MODES_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("-s", "--set", action="append", metavar="PATH=VALUE", help="set a spec path or a ${variable}; repeatable")
    add("--data-dir", metavar="DIR", help="where run folders go (default: ./data)")
    add("--run-dir", metavar="DIR", help="use this folder (within any --data-dir), and resume it if it holds this run")
    add("--edited-code", action="store_true", default=None, help="resume with your code as it is now, not as it was")
    add("--episodes", type=_positive, metavar="N", help="episodes to play in enjoy, eval and record")
    add("--trial", type=int, metavar="N", help="whose policy to use (default: the best), or which trial to resume")
    add("--session", type=session, metavar="N", help="whose policy to use (default: the best); eval also takes all")
    add("--which", choices=["best", "last"], help="which of a session's policies (default: best)")
    add("--format", choices=["gif", "mp4", "pt2", "onnx", "c", "minari", "npz"], help="for enjoy, export or record")
    add("--seed", type=_seed, metavar="N", help="the seed of the episode that enjoy plays first, as a report gives it")
    add("--baseline", metavar="LABEL", help="record this rule of meta.baselines, in place of a policy")
    add("--label", action="append", metavar="OLD=NEW", help="rename a variant; the order given is the order shown")
    add("--math", action="store_true", default=None, help="read $...$ in labels as mathematics")
    add("--dry-run", action="store_true", default=None, help="only say what clean would free")
    add("--ray-address", metavar="ADDRESS", help="run on an existing Ray cluster")
    return parser


def _command() -> str:
    script = sys.argv[0]
    if script.endswith("__main__.py"):
        return "python -m lab"
    return f"python {_quoted(script)}" if script.endswith(".py") else "run-lab"


def _quoted(word: str) -> str:
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def _escaped(error: Any) -> tuple[str | bytes, int]:
    """For text that the console cannot encode. The raw bytes of a file's name pass, so that a printed path opens."""
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def _positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 9 or not 1 <= int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 to 1,000,000 (it is {text!r:.40})")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or len(text) > 20:
        raise argparse.ArgumentTypeError(f"should be a whole number from 0 up (it is {text!r:.40})")
    return int(text)


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Once, though an env may give the same one each time that it is made, and without Gymnasium's colours."""
    if (text := re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))) not in shown:
        shown.add(text)
        print(f"warning: {text}", file=sys.stderr)
