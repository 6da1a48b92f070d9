"""Run `python compare.py --help` for the flags."""

from ioulab.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(command="compare"))
