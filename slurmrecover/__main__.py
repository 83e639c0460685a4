from slurmrecover.cli import main

main(prog_name="slurmrecover")
