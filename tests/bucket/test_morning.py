"""What a job did with no client can be read from the bucket, with no runtime."""

from tests.support.sites import Site

SCRIPT = """
clock.sleep(600)
(workspace / "model").write_text("weights")
print("trained")
"""


def test_every_way_of_looking_rents_nothing(world, bucket, command, tmp_path):
    world.runs_scripts_here = True
    with world.manager(store=bucket.location) as evening:
        evening.run_script(world.script(SCRIPT), project="a", follow=False, stop=True)
    for _ in range(3):
        world.clock.advance(1000)
    assert world.fates == ["self-released"]

    def shown(line):
        ran = command(
            Site(world.folder / "home"), line, provider="simulated", store=bucket.location
        )
        assert ran.code == 0, ran
        assert "Drive" not in ran.out + ran.err
        return ran.out

    night = shown("job last")
    assert "completed" in night
    assert "trained" in night
    assert "in the bucket, verified" in shown("checkpoints -p a --verify --prune")
    assert "model" in shown("ls -p a")
    shown("get -p a model")
    shown("restore -p a --to restored")
    assert (
        (tmp_path / "model").read_text() == (tmp_path / "restored/model").read_text() == "weights"
    )
    assert "\na " in shown("projects")
    shown("status")
    shown("projects remove a --yes")
    assert bucket.store.folders() == set()
    assert len(world.machines) == 1
