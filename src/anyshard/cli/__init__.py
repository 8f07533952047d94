"""The command line."""


def main() -> None:
    from anyshard.cli.commands import app

    app(prog_name="anyshard")
