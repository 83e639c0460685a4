import click

from slurmrecover.cli.fleet import require_extra
from slurmrecover.sandbox.demo import run_demo


@click.command()
@click.option("--torch", "with_torch", is_flag=True, help="Train with PyTorch DDP across two nodes.")
@click.option("--dashboard", is_flag=True, help="Show the sandbox on the fleet dashboard, until Ctrl-C.")
@click.option("--port", type=click.IntRange(0, 65535), default=9878, show_default=True, help="The dashboard's port.")
@click.option(
    "--generated",
    type=click.IntRange(0, 10_000),
    default=256,
    show_default=True,
    help="How many made-up nodes to add to the dashboard. They are labelled as generated.",
)
def demo(with_torch: bool, dashboard: bool, port: int, generated: int) -> None:
    """Break a simulated GPU under a real Slurm job, and watch the recovery."""
    if dashboard:
        require_extra()
    run_demo(with_torch, port if dashboard else None, generated)
