import click

from slurmrecover.sandbox.demo import run_demo


@click.command()
@click.option("--torch", "with_torch", is_flag=True, help="Train with PyTorch DDP across two nodes.")
def demo(with_torch: bool) -> None:
    """Break a GPU under a real Slurm job, and watch the recovery."""
    run_demo(with_torch)
