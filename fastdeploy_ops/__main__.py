"""The command line: python -m fastdeploy_ops."""

import argparse
import importlib
import sys

from ._library import register_ops


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fastdeploy_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare the ops with plain Paddle on the best device")
    commands.add_parser("info", help="print versions, devices and backends, also of a broken install")
    arguments = parser.parse_args()
    try:
        if arguments.command != "info":
            register_ops()
        return importlib.import_module(f"._{arguments.command}", __package__).run()
    except (ImportError, ValueError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
