"""The command line: arguments in, exit status out. It imports nothing heavy, so `--help` is quick."""

import argparse
import codecs
import io
import multiprocessing
import os
import re
import shlex
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from lab.cli.modes import dispatch
from lab.cli.usage import check_usage
from lab.core.errors import RunError, SpecError, SpecWarning, describe_with_place

DONE, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130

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
  RUN_DIR report                 redraw the report
  RUN_DIR export                 write a policy that runs without this package
  RUN_DIR RUN_DIR... compare     one report over several runs, or trials as RUN_DIR/t3
  doctor                         try this machine's fast paths, and time them
  runs                           the runs under --data-dir; -s filters them
  [COMPONENT] list               the components, their options, and the shipped specs

SPEC_FILE is a JSON or YAML file, or the name of a shipped spec. Try: %(prog)s demo train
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
            *targets, mode = arguments.words
            check_usage(mode, arguments)
            return DONE if dispatch(targets, mode, arguments) else FAILED
        except (SpecError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_USAGE if isinstance(error, SpecError) else FAILED
        except KeyboardInterrupt as interrupt:
            if path := getattr(interrupt, "path", None):
                print(f"Interrupted. To go on: {_command()} {shlex.quote(str(path))} resume", file=sys.stderr)
                print(path)
            return INTERRUPTED
        except BrokenPipeError:  # as in `list | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return DONE
        except OSError as error:
            print(f"error: {error}", file=sys.stderr)
            return FAILED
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


def session(text: str) -> int | str:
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
    add(
        "-s", "--set", action="append", metavar="PATH=VALUE", help="set a dotted spec path or a ${variable}; repeatable"
    )
    add("--data-dir", metavar="DIR", help="where run folders go (default: ./data)")
    add(
        "--run-dir",
        metavar="DIR",
        help="use this folder (within --data-dir, if given), and resume it if it holds this run",
    )
    add("--episodes", type=_positive, metavar="N", help="episodes to play in enjoy, eval and record")
    add("--trial", type=int, metavar="N", help="whose policy to use (default: the best trial)")
    add("--session", type=session, metavar="N", help="whose policy to use (default: the best); eval also takes all")
    add("--which", choices=["best", "last"], help="which of a session's policies (default: best)")
    add(
        "--format", choices=["gif", "mp4", "pt2", "onnx", "minari", "npz"], help="two each for enjoy, export and record"
    )
    add("--ray-address", metavar="ADDRESS", help="run on an existing Ray cluster")
    return parser


def _command() -> str:
    script = sys.argv[0]
    if script.endswith("__main__.py"):
        return "python -m lab"
    return f"python {shlex.quote(script)}" if script.endswith(".py") else "run-lab"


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


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Once, though an env may give the same one each time that it is made, and without Gymnasium's colours."""
    if (text := re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))) not in shown:
        shown.add(text)
        print(f"warning: {text}", file=sys.stderr)
