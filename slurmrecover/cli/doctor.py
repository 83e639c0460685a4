import sys
from pathlib import Path

import click

from slurmrecover.admin.doctor.examination import examine
from slurmrecover.cli.output import config_option, json_option, print_json
from slurmrecover.system.text import printable


@click.command()
@config_option
@json_option
def doctor(config_file: Path | None, as_json: bool) -> None:
    """Check this node's setup, and suggest a fix for each problem. Exits with 1 if there is a problem."""
    findings = examine(config_file)
    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        print_json({"passed": not problems, "findings": findings})
    else:
        for finding in findings:
            level = finding.level.upper() if finding.level == "problem" else finding.level
            click.echo(f"{level:<8} {finding.check:<12} {printable(finding.text)}")
            click.echo(f"{'':<21} Fix: {printable(finding.fix)}") if finding.fix else None
        count = {0: "No problem", 1: "One problem"}.get(problems, f"{problems} problems")
        click.echo(f"\n{count} found." + " To test a recovery, run: slurmrecover drill" * (not problems))
    sys.exit(bool(problems))
