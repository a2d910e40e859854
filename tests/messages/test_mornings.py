"""What a user reads about a night's work, for each way that the night may have gone."""

from dataclasses import replace

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.manager.results import Curve, Reclaim, Story
from colab_persist_ext.presentation.remedies import for_notebook, worded
from colab_persist_ext.presentation.stories import story_lines
from tests.messages.test_tables import JOB, THEN

MORNING = THEN + 8 * 3600
LOSS = Curve("loss", "step", (1, 9000), (2.5, 0.41237))
WATCHED = Reclaim("aaaaaaaaaa", THEN + 3600, "step 1,240 of 9,000", "step 1,200", 95, True)
UNWATCHED = replace(WATCHED, step=None, went_on_from=None, was_watched=False)
FINISHED = Story(
    job=JOB.id,
    label="trainer.train()",
    status="completed",
    began_at=THEN,
    ended_at=MORNING,
    step="step 9,000 of 9,000",
    step_at=MORNING,
    curves=(LOSS,),
    reclaims=(),
    units=13.7,
    next_step=Advice(remedy("{} lists what it left.", "files", project="demo")),
)
UNDER_WAY = replace(
    FINISHED, status="running", ended_at=None, step="step 4,100 of 9,000", next_step=""
)
NIGHTS = {
    "Undisturbed": FINISHED,
    "Reclaimed and retried": replace(FINISHED, reclaims=(WATCHED,)),
    "Reclaimed again and again": replace(FINISHED, reclaims=(WATCHED,) * 7),
    "Reclaimed while the computer slept": replace(
        UNDER_WAY,
        status="interrupted",
        ended_at=MORNING,
        reclaims=(UNWATCHED,),
        next_step=Advice(remedy("{} goes on with it.", "resume", id=JOB.id)),
    ),
    "With no checkpoint read yet": replace(
        UNDER_WAY, status="unknown", reclaims=(replace(UNWATCHED, lost_seconds=None),)
    ),
    "Still running, as a later try": replace(UNDER_WAY, job="bbbbbbbbbb", reclaims=(WATCHED,)),
    "Diverged": replace(
        FINISHED, status="failed", curves=(replace(LOSS, y=(2.5, None)),), next_step=""
    ),
}


def test_mornings(check_snapshot):
    jobs = {title: replace(JOB, story=story) for title, story in NIGHTS.items()}
    jobs["The last cell of a Run All"] = replace(JOB, cell_before=FINISHED)
    check_snapshot(
        "\n".join([f"\n## {title}", *story_lines(worded(job, for_notebook))])
        for title, job in jobs.items()
    )
