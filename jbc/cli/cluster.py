"""Run a command as one task of a Slurm job step."""

import logging


def join_cluster() -> bool:
    """Join any other tasks of this Slurm step, and return whether this task is the leader.

    Only the leader should print results. The other tasks log nothing except errors.
    """
    from jbc.runtime.cluster import is_leader, join_slurm_step

    join_slurm_step()
    if not is_leader():
        logging.getLogger("jbc").setLevel(logging.ERROR)
    return is_leader()
