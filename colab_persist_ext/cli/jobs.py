"""The commands that run scripts and look after jobs."""

from argparse import Namespace
from pathlib import Path

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.results import Caller, Job, Sweep
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import (
    Flag,
    OneOf,
    hardware_of,
    parameters_of,
    run_of,
    sweep_of,
    wait_of,
)
from colab_persist_ext.presentation.remedies import for_terminal, worded
from colab_persist_ext.presentation.tables import jobs_table, trials_table
from colab_persist_ext.presentation.text import job_text, log_text, sweep_notes
from colab_persist_ext.protocol.records import ACTIVE

_EXIT_CODES = {"timed_out": 124, "cancelled": 130}  # The codes of `timeout` and of Ctrl-C.


@command(
    "run",
    flags.RUN,
    flags.KEEP,
    flags.SCRIPT,
    Flag("-o", "--output", metavar="OUT", type=Path, help="a notebook's executed copy"),
    Flag("--checkpoint-seconds", metavar="S", type=float, help="time between saves"),
    usage="[options] SCRIPT [-- ARGS]",
    takes_arguments=True,
)
def run(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Run a script or a notebook as a job, then save and release the runtime."""
    started = manager.run_script(
        options.script,
        options.arguments,
        hardware=hardware_of(options, manager.accelerator),
        stop=not options.keep,
        checkpoint_seconds=options.checkpoint_seconds,
        follow=not options.detach,
        retries=options.retries or 0,
        parameters=parameters_of(options),
        output=options.output,
        wait=wait_of(options),
        caller=Caller(Path.cwd()),
        listener=terminal.listen,
        **run_of(options),
    )
    if options.detach:
        terminal.say(f"Follow it with colab-persist job {started.id} --follow.")
        return Answer(started, started.id)
    return _ending(started, terminal)


@command(
    "sweep", flags.SWEEP, usage="--grid K=V1,V2 [options] SCRIPT [-- ARGS]", takes_arguments=True
)
def sweep(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Run a script or a notebook once for each combination, then save and release."""
    done = manager.sweep(
        options.script,
        project=options.project,
        hardware=hardware_of(options, manager.accelerator),
        wait=wait_of(options),
        caller=Caller(Path.cwd()),
        listener=terminal.listen,
        **sweep_of(options),
    )
    return _sweeps_ending(done, terminal)


@command("resume", flags.RESUME)
def resume(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Go on with the newest cell, job or sweep that was cut off, from its last save."""
    done = manager.resume(options.id, retries=options.retries, listener=terminal.listen)
    if isinstance(done, Job):
        return _ending(done, terminal)
    if isinstance(done, Sweep):
        return _sweeps_ending(done, terminal)
    terminal.say("The cell has completed.")
    return Answer({"status": "completed"}, exit_code=int(bool(done.stop and done.stop.has_failed)))


@command("job", flags.JOB, OneOf(flags.FOLLOW, flags.CANCEL))
def job(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """List jobs, or show, follow or cancel one."""
    if options.id is None:
        if options.follow or options.cancel:
            raise InvalidRequestError("Give the job's id. colab-persist job lists them.")
        listed = manager.jobs(cells=not options.json, listener=terminal.listen)
        return Answer({"jobs": listed}, jobs_table(worded(listed, for_terminal)).text)
    if options.follow:
        return _ending(manager.job(options.id, follow=True, listener=terminal.listen), terminal)
    if not options.cancel:
        found = manager.job(options.id, listener=terminal.listen)
        return Answer(found, log_text(found) + job_text(worded(found, for_terminal)))
    if cancelled := manager.cancel(options.id, listener=terminal.listen):
        return Answer(
            cancelled, job_text(worded(cancelled, for_terminal)), _cleanup_code(cancelled)
        )
    return Answer({"id": options.id, "status": "cancelled"}, f"Cell {options.id} was ended.")


@command("watch", has_json=False)
def watch(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Run the watcher here, until nothing is left to follow, retry or release."""
    from colab_persist_ext.watcher.process import in_the_foreground  # Slow to load.

    in_the_foreground(manager.home_path, terminal.listen)
    return Answer({}, "Nothing is left to watch.")


def _sweeps_ending(done: Sweep, terminal: Terminal) -> Answer:
    for text in sweep_notes(done):
        terminal.say(text)
    is_sound = all(trial.status in ("completed", *ACTIVE) for trial in done.trials)
    code = int(not is_sound or any(map(_cleanup_code, done.jobs)))
    return Answer(done, trials_table(done.trials).text, code)


def _ending(job: Job, terminal: Terminal) -> Answer:
    terminal.say(job_text(worded(job, for_terminal)))  # Not on stdout, which is the script's.
    return Answer(job, exit_code=_exit_code(job))


def _exit_code(job: Job) -> int:
    if job.status == "completed":
        return _cleanup_code(job)
    if job.status == "failed" and job.exit_code:
        return job.exit_code if job.exit_code > 0 else 128 - job.exit_code
    return _EXIT_CODES.get(job.status, 1)


def _cleanup_code(job: Job) -> int:
    """The exit code 1 if the job's work is unsaved or its runtime may still bill, else 0."""
    return int(job.runtime_cleanup == "unverified" or bool({*job.troubles} - {"reclaimed"}))
