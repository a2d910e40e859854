"""Code for a simulated cell or script that writes down its course, as `resumable` does."""

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.courses import Course, Curve, live_file

STEP_SECONDS = 10


def training(steps):
    return f"from {__name__} import train\ntrain(machine, workspace, clock, {steps})\n"


def train(machine, workspace, clock, steps):
    """It goes on from the step that its workspace has, and its loss is 1 / step."""
    project, place = workspace.name, workspace / "step"
    activities = machine.supervisor._gate.activities()
    id = next(work.id for work in activities if work.project == project and work.kind != "transfer")
    done, saved_at = map(float, place.read_text().split()) if place.exists() else (0, None)
    (file := live_file(machine.layout, project, id)).parent.mkdir(exist_ok=True)
    for step in range(int(done) + 1, steps + 1):
        x = tuple(range(1, step + 1))
        loss = Curve("loss", "step", x, tuple(1 / n for n in x), (done,) if done else ())
        origin = f"step {done:.0f} of {steps}" if done else ""
        course = Course(f"step {step} of {steps}", machine.clock.time(), (loss,), origin, saved_at)
        write_atomically(file, wire.dumps(course))
        clock.sleep(STEP_SECONDS)
        write_atomically(place, f"{step} {machine.clock.time()}")
