"""`sagestream review`"""

from pathlib import Path

import click

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("base", metavar="BASE_CDK_OUT", type=_FOLDER)
@click.argument("head", metavar="HEAD_CDK_OUT", type=_FOLDER)
@click.option("--title", help="The comment's heading.")
@click.option("--allow-data-loss", is_flag=True, help="Report a loss of kept data, but do not fail on it.")
def command(base: Path, head: Path, title: str | None, allow_data_loss: bool) -> None:
    """Explain, in Markdown, what deploying HEAD_CDK_OUT over BASE_CDK_OUT will do. It needs no credentials.

    It exits with 1 if AWS will refuse the change or if it destroys kept data, and with 2 if a folder cannot be read.
    """
    from sagestream.review import ReviewError, review

    try:
        result = review(base, head, title)
    except ReviewError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
    # As bytes, since a redirected stdout on Windows is not UTF-8.
    click.echo(result.markdown.encode(errors="replace"), nl=False)
    raise SystemExit(1 if result.is_refused or (result.destroys_data and not allow_data_loss) else 0)
