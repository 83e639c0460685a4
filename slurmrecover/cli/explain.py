import click

from slurmrecover.admin import explain as explaining
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config import loader


@click.command()
@click.argument("job")
@json_option
def explain(job: str, as_json: bool) -> None:
    """Show why JOB was interrupted, and how it was recovered."""
    explanation = explaining.explain(job, loader.load_leniently())
    if as_json:
        print_json(explanation)
    else:
        click.echo(explaining.in_words(explanation))
