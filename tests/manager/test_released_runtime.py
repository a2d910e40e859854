"""People upgrade under a running runtime, which keeps the code that it started with."""

import pytest

from colab_persist_ext import InvalidRequestError
from tests.support.released import check_out, run_released
from tests.support.sites import printed


def test_a_runtime_of_the_first_release_is_used_saved_rescued_and_stopped(site, tmp_path):
    start = """manager.run_cell("epoch = 3; open('model', 'w').write('old')")"""
    run_released(check_out(tmp_path / "release"), site, start)

    manager = site.manager()
    result = manager.run_cell("epoch += step", inputs={"step": 1}, outputs=["epoch"])
    assert result.variables == {"epoch": 4}
    assert printed(manager, "print('new kernel')", project="other") == "new kernel\n"
    assert len(manager.save()) == 2
    manager.get("model", tmp_path / "rescued")
    manager.restore(to=tmp_path / "copy")
    assert (tmp_path / "rescued").read_text() == (tmp_path / "copy/model").read_text() == "old"
    with pytest.raises(InvalidRequestError, match="older release, which cannot restart kernel"):
        manager.restart()

    (tmp_path / "job.py").write_text("print('ran')")
    with site.manager() as visitor:
        spared = visitor.run_script(tmp_path / "job.py", stop=True)
    assert (spared.log_tail, spared.runtime_cleanup) == ("ran\n", "pending")
    assert manager.run_script(tmp_path / "job.py", stop=True).runtime_cleanup == "verified"

    assert site.machines() == []
    assert printed(manager, "print(epoch, open('model').read())") == "4 old\n"
