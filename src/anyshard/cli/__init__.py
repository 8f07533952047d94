"""The command line: a module for each command, with its options and what it prints.

The work itself is in `anyshard.tools`. `--help` imports every command's module, so each imports
NumPy, rich and the engine only inside its command.
"""


def main() -> None:
    from anyshard.cli.commands import app

    app(prog_name="anyshard")
