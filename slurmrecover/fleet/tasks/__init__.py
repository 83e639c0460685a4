"""What the collector does beside answering: `slurm` asks the controller, and `webhook` posts for all nodes.

Each notes in the table `tasks` how its last turn went, so that any page can say so.
"""

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.store import schema
from slurmrecover.fleet.store.database import Database, put

SLURM, WEBHOOK = "slurm", "webhook"


def in_words(error: Exception) -> str:
    return str(error) if isinstance(error, SlurmRecoverError) else f"slurmrecover hit an internal error ({error!r})."


def note_problem(database: Database, task: str, problem: str) -> None:
    with database.writing() as connection:
        put(connection, schema.tasks, [{"name": task, "done_at": None, "problem": problem}], "keep")
        connection.execute(schema.tasks.update().where(schema.tasks.c.name == task).values(problem=problem))
